// The chat, and the controls around it.

import { Answer } from "./answer.js";
import { element } from "./dom.js";
import { showState } from "./live.js";
import { chunks, getJson, request } from "./server.js";

const POLL_MILLISECONDS = 1000;
const REFUSED_MILLISECONDS = 5000; // a refused key is tried less often, since each refusal is a line in the server's log
const [model, turns, notice, composer, message, send, settings, key, system, seed, toggle, clear] =
  "model turns notice composer message send settings key system seed toggle clear"
    .split(" ")
    .map((id) => document.getElementById(id));

let history = [];
let answering = null; // the AbortController of the answer under way
let refusal = null; // the key that a poll last had refused, and when to try it again
let serverProblem = null; // what the last poll found
let questionProblem = null; // why the last question failed

function openSettings(open) {
  toggle.setAttribute("aria-expanded", open);
}

function showProblems() {
  const text = [...new Set([serverProblem, questionProblem])].filter(Boolean).join("\n");
  if (notice.textContent !== text) notice.textContent = text; // a screen reader speaks each change
}

function showModels(states) {
  const names = states.filter((state) => state.kind === "generator").map((state) => state.name);
  if (JSON.stringify(names) === JSON.stringify([...model.options].map((option) => option.value))) return;
  const chosen = model.value;
  model.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

async function poll() {
  const offered = key.value.trim();
  if (document.hidden || (offered === refusal?.key && performance.now() < refusal.until)) return;
  let problem = null;
  try {
    const states = await getJson("page/state", offered);
    refusal = null;
    showModels(states);
    const { not_ready: down = [] } = await getJson("health", offered);
    const shown = states.find((state) => state.name === model.value) ?? states[0];
    showState(down.includes(shown.name) ? null : shown);
    if (down.length) problem = `The engine is down for ${down.join(", ")}.`;
  } catch (error) {
    showState(null);
    problem = error.message;
    if (error.status === 401) {
      if (!refusal) openSettings(true);
      refusal = { key: offered, until: performance.now() + REFUSED_MILLISECONDS };
    }
  }
  if (questionProblem === serverProblem && problem !== serverProblem) questionProblem = null;
  serverProblem = problem;
  showProblems();
}

function body(question) {
  const numbers = [...new FormData(settings)].filter(([, value]) => value).map(([name, value]) => [name, Number(value)]);
  const json = JSON.stringify({
    model: model.value || undefined,
    messages: [...(system.value.trim() ? [{ role: "system", content: system.value }] : []), ...history, question],
    stream: true,
    stream_options: { include_usage: true },
    ...Object.fromEntries(numbers),
  });
  // A Number would round a seed of over 53 bits, and JSON.stringify takes no BigInt.
  return seed.value.trim() ? `${json.slice(0, -1)},"seed":${BigInt(seed.value)}}` : json;
}

async function ask(content) {
  const question = { role: "user", content };
  const answer = new Answer(turns);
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
      if (!answer.isEmpty) began ||= performance.now();
      if (choices[0]?.finish_reason === "length") notes.push("Cut off at the token limit");
      if (usage) notes.push(speed(usage.completion_tokens, began));
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    if (!stopped) questionProblem = error.message;
    if (error.status === 401) openSettings(true);
    showProblems();
    notes.push(stopped ? "Stopped" : "Failed");
    if (answer.isEmpty) {
      // The question goes back into the box to be sent again, before anything that has been typed since.
      asked.remove();
      answer.node.remove();
      if (chat === history) message.value = [content, message.value].filter(Boolean).join("\n\n");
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

// The first click of a double click turns Send into Stop, or Stop into Send.
send.addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault();
});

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
  questionProblem = null;
  if (refusal) refusal.until = 0;
  showProblems();
  try {
    await ask(content);
  } finally {
    answering = null;
    send.textContent = "Send";
  }
});

message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering && !event.repeat) composer.requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") answering?.abort();
});

clear.addEventListener("click", () => {
  answering?.abort();
  history = [];
  turns.replaceChildren();
  questionProblem = null;
  showProblems();
  message.focus();
});

toggle.addEventListener("click", () => openSettings(toggle.getAttribute("aria-expanded") !== "true"));

key.value = sessionStorage.getItem("key") ?? "";
key.addEventListener("input", () => sessionStorage.setItem("key", key.value));

while (true) {
  await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
