// Node runs this before Codex's ACP adapter. It announces each message that Codex has finished.
//
// When the model's reply breaks off, Codex keeps the finished messages and asks only for the rest. The adapter does not
// say when a message is finished, so without this the last one would be discarded as half an answer.

import { subscribe } from "node:diagnostics_channel";
import { StringDecoder } from "node:string_decoder";

function announceIfFinished(line) {
  if (!line.includes('"item/completed"')) return;
  let message;
  try {
    message = JSON.parse(line);
  } catch {
    return; // The adapter reports such a line itself.
  }
  const item = message.params?.item;
  if (message.method === "item/completed" && item?.type === "agentMessage") {
    const notification = { jsonrpc: "2.0", method: "_dormouse/message_finished", params: { messageId: item.id } };
    process.stdout.write(JSON.stringify(notification) + "\n");
  }
}

// The adapter reads the same stream as bytes, so its encoding must not be set.
function watch(output) {
  const decoder = new StringDecoder("utf8");
  let unfinished = "";
  output.on("data", (chunk) => {
    const lines = decoder.write(chunk).split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    lines.forEach(announceIfFinished);
  });
}

subscribe("child_process", ({ process: child }) => {
  child.once("spawn", () => {
    if (child.spawnargs.includes("app-server") && child.stdout) watch(child.stdout);
  });
});
