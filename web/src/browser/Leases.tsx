// The way from a chat to the browsers that its agent and its task agents have.

import type { VNode } from "preact";
import { useEffect } from "preact/hooks";
import { get } from "../api/http";
import type { Chat } from "../api/types";
import { below } from "../state/inbox";
import { visible } from "../state/session";
import { useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { LEASES, type Lease } from "./api";

const EVERY_MS = 4000;

export function Leases({ chat }: { chat: Chat }): VNode | null {
  const [chats, leases] = [
    [chat, ...below(chat).map(([task]) => task)],
    useLoad(() => get<Lease[]>(LEASES), []),
  ];
  const own = leases.value?.filter((lease) => chats.some(({ id }) => id === lease.chat)) ?? [];
  const mayChange = visible.value && (own.length > 0 || chats.some(({ waiting }) => waiting > 0));
  useEffect(() => {
    if (!mayChange) return;
    const timer = setInterval(leases.reload, EVERY_MS);
    return () => {
      clearInterval(timer);
      leases.reload();
    };
  }, [mayChange]);
  return own.length > 0 ? (
    <nav class="tasks" aria-label="Browsers">
      {own.map(({ lease_id, profile, taken_over }) => (
        <a
          key={lease_id}
          href={`#/live/${lease_id}`}
          class={taken_over ? "tag tag-asking" : "tag tag-working"}
        >
          <Icon name="globe" />
          Browser · {taken_over ? "Yours" : profile}
        </a>
      ))}
    </nav>
  ) : null;
}
