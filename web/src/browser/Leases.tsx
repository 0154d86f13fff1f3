// Links from a chat to the browsers that its agent and its task agents have leased.

import type { VNode } from "preact";
import { useEffect } from "preact/hooks";
import { getJson } from "../api/http";
import type { Chat, Lease } from "../api/types";
import { tasksOf } from "../state/inbox";
import { visible } from "../state/session";
import { useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { LEASES_PATH } from "./api";

const POLL_INTERVAL_MS = 4000;

export function Leases({ chat }: { chat: Chat }): VNode | null {
  const allLeases = useLoad(() => getJson<Lease[]>(LEASES_PATH), []);
  const family = [chat, ...tasksOf(chat)];
  const leases =
    allLeases.value?.filter((lease) => family.some(({ id }) => id === lease.chat)) ?? [];

  const isWorking = family.some(({ waiting }) => waiting > 0);
  const shouldPoll = visible.value && (leases.length > 0 || isWorking);
  useEffect(() => {
    if (!shouldPoll) return;
    const timer = setInterval(allLeases.reload, POLL_INTERVAL_MS);
    return () => {
      clearInterval(timer);
      // A lease may have begun since the last poll.
      allLeases.reload();
    };
  }, [shouldPoll]);

  if (leases.length === 0) return null;
  return (
    <nav class="tasks" aria-label="Browsers">
      {leases.map(({ lease_id, profile, taken_over }) => (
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
  );
}
