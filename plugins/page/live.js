// The live view of one model: its throughput, its queue and its KV cache.

const POINTS = 60;
let last = null;
let speeds = [];

// A null state blanks every figure.
export function showState(state) {
  const now = performance.now() / 1000;
  if (!state || state.name !== last?.state.name) {
    last = null;
    speeds = [];
  }
  const rate = (field) => (last ? Math.max(state[field] - last.state[field], 0) / (now - last.time) : 0);
  const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
  const figures = state && {
    speed: Math.round(rate("generated_tokens")).toLocaleString(),
    reading: Math.round(rate("prompt_tokens")).toLocaleString(),
    running: state.running,
    waiting: state.waiting,
    cache: percent(state.cache_used),
    hits: percent(state.cached_tokens / (state.prompt_tokens || 1)),
  };
  for (const cell of document.querySelectorAll("dd")) cell.textContent = figures?.[cell.id] ?? "–";
  speeds = [...Array(POINTS).fill(0), ...speeds, rate("generated_tokens")].slice(-POINTS);
  const top = Math.max(...speeds, 1);
  const points = speeds.map((speed, index) => `${index},${20 - (20 * speed) / top}`);
  document.getElementById("history").setAttribute("points", points.join(" "));
  last = state && { state, time: now };
}
