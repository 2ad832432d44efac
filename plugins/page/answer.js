// One answer as it grows: its reasoning, its text as Markdown or raw, and a note on how it ended.

import { copy, element, patch } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const REST = 4; // after a drawing, the page rests this many times as long, so that a long answer leaves it responsive
const FOLLOWING_PIXELS = 40;
const COPIED_MILLISECONDS = 1500;

export class Answer {
  content = "";
  reasoning = "";
  #thoughts = element("div");
  #details = element("details", [element("summary", ["Reasoning"]), this.#thoughts], { hidden: true });
  #markdown = new MarkdownView();
  #raw = element("pre", [], { className: "raw", hidden: true });
  #note = element("small", ["Waiting…"]);
  #rawButton = element("button", ["Raw"], { ariaPressed: "false", onclick: () => this.#toggleRaw() });
  #copyButton = element("button", ["Copy"], { onclick: () => this.#copy() });
  #footer = element("footer", [this.#note, this.#rawButton, this.#copyButton]);
  #frame = 0;
  #restsUntil = 0;
  #scroller;
  node = element("article", [this.#details, this.#markdown.node, this.#raw, this.#footer], {
    className: "assistant",
    ariaBusy: "true",
  });

  // `scroller` follows the answer's end, unless the reader has scrolled away.
  constructor(scroller) {
    this.#scroller = scroller;
  }

  get isEmpty() {
    return !this.content && !this.reasoning;
  }

  add(delta) {
    this.content += delta.content ?? "";
    this.reasoning += delta.reasoning ?? "";
    if (!this.isEmpty) this.#drawSoon();
  }

  end(note) {
    cancelAnimationFrame(this.#frame);
    this.#draw(note);
    this.node.ariaBusy = "false";
  }

  #drawSoon() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      const began = performance.now();
      if (began < this.#restsUntil) return this.#drawSoon();
      this.#draw(this.content ? "" : "Reasoning…");
      const ended = performance.now();
      this.#restsUntil = ended + REST * (ended - began);
    });
  }

  #draw(note) {
    const scroller = this.#scroller;
    const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOWING_PIXELS;
    this.#details.hidden = !this.reasoning;
    patch(this.#thoughts, [new Text(this.reasoning)]);
    this.#note.textContent = note;
    this.#drawContent();
    const end = scroller.scrollHeight; // reading it lays the page out, which is part of a drawing's time
    if (following) scroller.scrollTop = end;
  }

  #drawContent() {
    if (this.#raw.hidden) this.#markdown.show(this.content);
    else patch(this.#raw, [new Text(this.content)]);
  }

  #toggleRaw() {
    const isRaw = this.#raw.hidden;
    this.#raw.hidden = !isRaw;
    this.#markdown.node.hidden = isRaw;
    this.#rawButton.ariaPressed = String(isRaw);
    this.#drawContent();
  }

  async #copy() {
    this.#copyButton.textContent = (await copy(this.content || this.reasoning)) ? "Copied" : "Not copied";
    setTimeout(() => (this.#copyButton.textContent = "Copy"), COPIED_MILLISECONDS);
  }
}
