// Makes and updates DOM nodes. A string only ever becomes a text node, so nothing in it can be markup.

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Makes the parent's children, from `start` on, like `wanted`. What has not changed stays, and so does a selection in it.
export function patch(parent, wanted, start = 0) {
  for (const [index, node] of wanted.entries()) {
    const old = parent.childNodes[start + index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) continue;
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
    else old.replaceWith(node);
  }
  while (parent.childNodes.length > start + wanted.length) parent.lastChild.remove();
}

// Resolves to whether the text reached the clipboard.
export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, only localhost has `navigator.clipboard`.
    const focused = document.activeElement;
    const holder = element("textarea", [], { value: text, readOnly: true, className: "unseen" });
    document.body.append(holder);
    holder.select();
    const copied = document.execCommand("copy");
    holder.remove();
    focused?.focus();
    return copied;
  }
}
