// The server's OpenAI routes, and the key that it may want.

import { byId, stored } from "./dom.js";

const storedKey = stored("sessionStorage", "key", "");
let key = storedKey.get();

export async function listModels() {
  return (await (await call("v1/models")).json()).data.map((model) => model.id);
}

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(body, signal) {
  const request = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The server closed the connection before the reply ended.");
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error instanceof TypeError ? new Error("The server cannot be reached. Is pronk serve still running?") : error;
  });
  if (response.ok) return response;
  if (response.status === 401 && (await askForKey())) return call(path, options);
  const body = await response.json().catch(() => ({}));
  throw refusal(body.error ?? { message: `The server answered with status ${response.status}.` });
}

const refusal = ({ message, code }) => Object.assign(new Error(message), { code });

/** Resolves to whether a key was given. */
function askForKey() {
  const dialog = byId("login");
  byId("login-note").textContent = key
    ? "That key was refused. Try again."
    : "It is the one given to pronk serve, and is kept until you close this tab.";
  byId("key").value = dialog.returnValue = "";
  dialog.showModal();
  dialog.onsubmit = (event) => {
    event.preventDefault();
    storedKey.set((key = byId("key").value.trim()));
    dialog.close("given");
  };
  return new Promise((resolve) => (dialog.onclose = () => resolve(Boolean(dialog.returnValue))));
}
