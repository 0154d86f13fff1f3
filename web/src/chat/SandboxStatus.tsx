// The line under a chat's title, which names its agent and the state of its sandbox.

import type { VNode } from "preact";
import type { Chat } from "../api/types";
import { EndUser } from "../ui/EndUser";

const STATE_LABELS: Record<string, string> = {
  starting: "Waking",
  awake: "Awake",
  asleep: "Asleep",
  cold: "Off",
  failed: "Failed",
};

export function SandboxStatus({ chat }: { chat: Chat }): VNode {
  const state = chat.sandbox_state ?? "cold";
  return (
    <p class={`state state-${state}`}>
      <span class="clip">{chat.agent}</span>
      <span class="lamp" />
      {STATE_LABELS[state] ?? state}
      <EndUser id={chat.end_user} />
    </p>
  );
}
