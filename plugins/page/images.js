// A question's images. Each is a file's name and its bytes as a data URL, the only kind that the page's policy shows.
// They are kept in memory alone: a single photograph would fill the browser's storage.

import { element } from "./dom.js";

// The formats that the server reads, by how their files start. A file's own type only follows from its name.
const SIGNATURES = {
  "image/jpeg": /^\xff\xd8\xff/,
  "image/png": /^\x89PNG/,
  "image/webp": /^RIFF.{4}WEBP/s,
  "image/gif": /^GIF8/,
  "image/bmp": /^BM/,
};
const SIGNATURE_BYTES = 12;
export const MEDIA_TYPES = Object.keys(SIGNATURES);

// The thumbnails of the images that the next question will have.
export class Tray {
  #images = new Map(); // by their list items
  #reading = null; // the refusals of the latest files, while those are read
  #list;
  #box;

  // `box` gets the focus when the last thumbnail is removed.
  constructor(list, box) {
    this.#list = list;
    this.#box = box;
  }

  get isEmpty() {
    return !this.#images.size;
  }

  // Resolves to a message for each file that is refused.
  async add(files) {
    const reading = (this.#reading = this.#read(files, this.#reading));
    const refusals = await reading;
    if (this.#reading === reading) this.#reading = null;
    return refusals;
  }

  // Resolves to whether all files that are being read turn out to be images.
  async allRead() {
    return !(await this.#reading)?.length;
  }

  take() {
    const images = [...this.#list.children].map((item) => this.#images.get(item));
    this.#images.clear();
    this.#list.replaceChildren();
    return images;
  }

  // They go before any that have been added since.
  putBack(images) {
    this.#list.prepend(...images.map((image) => this.#item(image)));
  }

  // Files are read one by one, after the `earlier` ones, so that they keep their order.
  async #read(files, earlier) {
    const refusals = [...((await earlier) ?? [])];
    for (const file of files) {
      try {
        const image = await imageOf(file);
        if (image) this.#list.append(this.#item(image));
        else refusals.push(`${file.name} is not a JPEG, PNG, WebP, GIF or BMP image.`);
      } catch {
        refusals.push(`${file.name} cannot be read as an image.`);
      }
    }
    return refusals;
  }

  #item(image) {
    const onclick = () => this.#remove(item);
    const remove = element("button", ["×"], { type: "button", ariaLabel: `Remove ${image.name}`, onclick });
    const item = element("li", [picture(image), remove]);
    this.#images.set(item, image);
    return item;
  }

  #remove(item) {
    const neighbour = item.nextSibling ?? item.previousSibling;
    (neighbour?.querySelector("button") ?? this.#box).focus();
    this.#images.delete(item);
    item.remove();
  }
}

// Calls `take` with the files that are pasted or dropped anywhere on the page.
export function onFiles(take) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  const highlight = (isOn) => document.body.classList.toggle("dropping", isOn);
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy text together with a picture of that text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
    event.preventDefault();
    take([...files]);
  });
  // Left to itself, the browser would open a dropped file, and the chat would be lost.
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    highlight(true);
  });
  document.addEventListener("dragleave", () => highlight(false));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    highlight(false);
    take([...event.dataTransfer.files]);
  });
}

// A message's content, in OpenAI's form.
export function contentOf(text, images) {
  if (!images.length) return text;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return text.trim() ? [...parts, { type: "text", text }] : parts;
}

export function gallery(images) {
  return element("div", images.map(picture), { className: "images" });
}

function picture({ name, url }) {
  return element("img", [], { src: url, alt: name, title: name, draggable: false });
}

// Resolves to null for a file of another format, and rejects a broken one.
async function imageOf(file) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, SIGNATURE_BYTES).arrayBuffer()));
  const type = MEDIA_TYPES.find((each) => SIGNATURES[each].test(start));
  if (!type) return null;
  (await createImageBitmap(file)).close();
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    reader.onload = resolve;
    reader.onerror = reject;
    reader.readAsDataURL(new Blob([file], { type }));
  });
  return { name: file.name, url: reader.result };
}
