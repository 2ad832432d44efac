// The chat, and the controls around it.

import { showState } from "./live.js";
import { element, render } from "./markdown.js";
import { chunks, request } from "./server.js";

const POLL_MILLISECONDS = 1000;
const [model, turns, notice, composer, message, send, settings, key, system, toggle, clear] =
  "model turns notice composer message send settings key system toggle clear"
    .split(" ")
    .map((id) => document.getElementById(id));

let history = [];
let answering = null; // the AbortController of the answer under way
let refusedKey = null; // a refused key is not tried again, since each refusal is a line in the server's log
let pollProblem = null;

function openSettings(open) {
  toggle.setAttribute("aria-expanded", open);
}

function showError(error) {
  const text = error?.message ?? "";
  if (notice.textContent !== text) notice.textContent = text; // a screen reader speaks each change
  if (error?.status === 401) openSettings(true);
}

async function poll() {
  const offered = key.value.trim();
  if (document.hidden || offered === refusedKey) return;
  try {
    const states = await (await request("page/state", offered)).json();
    const names = states.filter((state) => state.kind === "generator").map((state) => state.name);
    if (JSON.stringify(names) !== JSON.stringify([...model.options].map((option) => option.value))) {
      model.replaceChildren(...names.map((name) => new Option(name, name)));
    }
    showState(states.find((state) => state.name === model.value) ?? states[0]);
    if (notice.textContent === pollProblem) showError(null);
    refusedKey = pollProblem = null;
  } catch (error) {
    showState(null);
    showError(error);
    pollProblem = error.message;
    if (error.status === 401) refusedKey = offered;
  }
}

function body(question) {
  const numbers = [...new FormData(settings)].filter(([, value]) => value).map(([name, value]) => [name, Number(value)]);
  return JSON.stringify({
    model: model.value,
    messages: [...(system.value.trim() ? [{ role: "system", content: system.value }] : []), ...history, question],
    stream: true,
    stream_options: { include_usage: true },
    ...Object.fromEntries(numbers),
  });
}

// An answer as it grows. It is drawn at most once a frame, and follows the end unless the reader has scrolled away.
class Answer {
  content = "";
  reasoning = "";
  #thoughts = element("div");
  #details = element("details", [element("summary", ["Reasoning"]), this.#thoughts], { hidden: true });
  #text = element("div");
  #note = element("small", ["Waiting…"]);
  #frame = 0;
  node = element("article", [this.#details, this.#text, this.#note], { className: "assistant", ariaBusy: "true" });

  add(delta) {
    this.content += delta.content ?? "";
    this.reasoning += delta.reasoning ?? "";
    if (this.content || this.reasoning) this.#frame ||= requestAnimationFrame(() => this.#draw(""));
  }

  end(note) {
    cancelAnimationFrame(this.#frame);
    this.#draw(note);
    this.node.ariaBusy = "false";
  }

  #draw(note) {
    const following = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    this.#frame = 0;
    this.#details.hidden = !this.reasoning;
    this.#thoughts.textContent = this.reasoning;
    this.#note.textContent = note;
    // Blocks that have not changed stay, and so does a selection in them.
    const before = [...this.#text.children];
    const after = [...render(this.content).children];
    let same = 0;
    while (after[same] && before[same]?.isEqualNode(after[same])) same++;
    for (const block of before.slice(same)) block.remove();
    for (const block of after.slice(same)) this.#text.append(block);
    if (following) turns.scrollTop = turns.scrollHeight;
  }
}

async function ask(content) {
  const question = { role: "user", content };
  const answer = new Answer();
  const chat = history; // "New chat" may replace the history while the answer is under way
  const asked = element("article", [content], { className: "user" });
  const notes = [];
  let began = 0;
  turns.append(asked, answer.node);
  turns.scrollTop = turns.scrollHeight;
  try {
    const options = { method: "POST", body: body(question), signal: answering.signal };
    for await (const { choices, usage } of chunks(await request("v1/chat/completions", key.value.trim(), options))) {
      answer.add(choices[0]?.delta ?? {});
      if (answer.content || answer.reasoning) began ||= performance.now();
      if (choices[0]?.finish_reason === "length") notes.push("Cut off at the token limit");
      if (usage) notes.push(speed(usage.completion_tokens, began));
    }
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
    notes.push(error.name === "AbortError" ? "Stopped" : "Failed");
    if (!answer.content && !answer.reasoning) {
      // No text came, so the question goes back into the box to be sent again.
      asked.remove();
      answer.node.remove();
      if (chat === history) message.value ||= content;
      return;
    }
  }
  answer.end(notes.join(" · "));
  chat.push(question, { role: "assistant", content: answer.content });
}

function speed(tokens, began) {
  const seconds = began && (performance.now() - began) / 1000;
  const count = `${tokens} token${tokens === 1 ? "" : "s"}`;
  return seconds > 0.2 ? `${count} · ${Math.round((tokens - 1) / seconds)} tokens/s` : count;
}

composer.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (answering) return answering.abort();
  const content = message.value;
  if (!content.trim()) return;
  openSettings(!settings.checkValidity());
  if (!settings.reportValidity()) return;
  answering = new AbortController();
  message.value = "";
  send.textContent = "Stop";
  showError(null);
  await ask(content);
  answering = null;
  send.textContent = "Send";
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) composer.requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") answering?.abort();
});

clear.addEventListener("click", () => {
  answering?.abort();
  history = [];
  turns.replaceChildren();
  showError(null);
  message.focus();
});

toggle.addEventListener("click", () => openSettings(toggle.getAttribute("aria-expanded") !== "true"));

key.value = sessionStorage.getItem("key") ?? "";
key.addEventListener("input", () => sessionStorage.setItem("key", key.value));

while (true) {
  await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
