// Bun, which opencode is built on, runs this before opencode's own code. It changes how opencode makes requests.

// Programs that the agent runs may be built on Bun too, and must not load this file.
delete process.env.BUN_INSPECT_PRELOAD;

const originalFetch = globalThis.fetch;
let previousBody;

function isLoopback(resource) {
  return URL.parse(resource.url ?? resource)?.hostname === "127.0.0.1";
}

// When the model's reply breaks off, opencode sends the same request again and streams the new answer straight after
// the unfinished one. Nothing in its ACP output marks the boundary, so this does.
function announceIfRepeated(body) {
  if (body === previousBody) {
    process.stdout.write(JSON.stringify({ jsonrpc: "2.0", method: "_dormouse/discard_answer" }) + "\n");
  }
  previousBody = body;
}

function patchedFetch(resource, options) {
  // opencode's ACP side calls its own HTTP server, which closes a connection that has been idle for about 5 s. After
  // a sleep that timer can fire just as the connection is reused, which fails the message. So none is reused.
  // The request for a prompt lasts as long as its turn, and must not time out.
  if (isLoopback(resource)) {
    return originalFetch(resource, { timeout: false, ...options, keepalive: false });
  }
  if (typeof options?.body === "string") {
    announceIfRepeated(options.body);
  }
  return originalFetch(resource, options);
}

globalThis.fetch = Object.assign(patchedFetch, { preconnect: originalFetch.preconnect });
