// Requests to the server. Paths are relative, so that the page also works below a proxy's prefix.

const PATIENCE_MILLISECONDS = 4000;

// The JSON of a route that answers at once unless the server hangs.
export async function getJson(path, key) {
  const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  try {
    return await (await request(path, key, { signal })).json();
  } catch (error) {
    if (signal.aborted) throw failure("The server is not responding.");
    throw "status" in error ? error : failure("The server's reply cannot be read.");
  }
}

export async function request(path, key, options = {}) {
  if (/[^ -~]/.test(key)) throw failure("The API key has characters that no key has.", 401);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : failure("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw failure(key ? "The server does not know this API key." : "This server needs an API key.", 401);
  }
  const body = await response.json().catch(() => null);
  if (response.status === 413) {
    const reason = body?.error?.message ?? "The request is too large for the server's proxy.";
    throw failure(`${reason} Send less text, or fewer or smaller images, or start a new chat.`, 413);
  }
  throw failure(body?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}

// The chunks of a stream in OpenAI's form.
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read().catch((error) => {
      if (error.name === "AbortError") throw error;
      return { done: true };
    });
    if (done) throw failure("The connection broke before the answer was complete.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw failure(chunk.error.message);
      yield chunk;
    }
  }
}

function failure(message, status) {
  return Object.assign(new Error(message), { status });
}
