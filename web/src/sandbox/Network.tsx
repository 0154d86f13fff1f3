// What a sandbox has tried to reach, the newest first.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { boxPath, call, get } from "../api/http";
import { follow } from "../api/stream";
import type { Chat } from "../api/types";
import { bytes, revealed, when } from "../ui/format";
import { useAction, useLoad, useUntilGone } from "../ui/hooks";
import { Await, Empty, IconButton, Problem } from "../ui/components";

interface Entry {
  seq: number;
  time: string;
  kind: string;
  host: string;
  port: number;
  verdict: string;
  reason: string | null;
  wanted: string | null;
  sent: number;
  received: number;
  open: boolean;
  inspected: boolean;
  method: string | null;
  path: string | null;
  status: number | null;
  secrets: string[];
}

const MAX_SHOWN = 200;

/** An inspected connection's requests say more than it does. */
function isTelling({ kind, verdict, inspected, open }: Entry): boolean {
  return !open && !(kind === "connection" && inspected && verdict === "allowed");
}

function summary({
  method,
  path,
  status,
  sent,
  received,
  secrets,
  verdict,
  reason,
  wanted,
}: Entry): string {
  if (wanted) return "Not among the hosts and paths that it may reach";
  if (verdict !== "allowed") return reason ?? verdict;
  const parts = [
    method && `${method} ${path ?? ""}`,
    status,
    `${bytes(sent)} out, ${bytes(received)} in`,
    secrets.length > 0 && `with ${secrets.join(", ")}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

export function Network({ chat: { sandbox } }: { chat: Chat }): VNode {
  const [[entries, setEntries], action, path] = [
    useState<Entry[]>([]),
    useAction(),
    boxPath(sandbox),
  ];
  const policy = useLoad(() => get<{ allow: string[] }>(`${path}/policy`), [path]);
  useUntilGone(
    (gone) => {
      let after = 0;
      const take = (more: Entry[]): void => {
        after = more.at(-1)?.seq ?? after;
        setEntries((old) => [...more.filter(isTelling).reverse(), ...old].slice(0, MAX_SHOWN));
      };
      return follow({ url: () => `${path}/egress?follow=true&after=${after}`, take }, gone);
    },
    [path],
  );

  const change = (what: "allow" | "remove", rule: string): void =>
    action.run(() => call("PATCH", `${path}/policy`, { [what]: [rule] }).then(policy.reload));
  // New rows would move a button from under a thumb, so what can be allowed has a list of its own, oldest first.
  const [wanted, setWanted] = useState<string[]>([]);
  const unlisted = entries.flatMap((entry) =>
    entry.wanted && !wanted.includes(entry.wanted) ? [entry.wanted] : [],
  );
  if (unlisted.length > 0 && wanted.length < 20)
    setWanted([...new Set([...wanted, ...unlisted.reverse()])].slice(0, 20));

  const row = (entry: Entry): VNode => (
    <li key={entry.seq} class="line tall">
      <span class={`lamp lamp-${entry.verdict}`} role="img" aria-label={entry.verdict} />
      <span class="two-lines">
        <span class="clip">
          {revealed(entry.host)}
          {entry.port !== 443 && `:${entry.port}`}
        </span>
        <small>{revealed(summary(entry))}</small>
      </span>
      <small>{when(entry.time)}</small>
    </li>
  );
  return (
    <Await on={policy}>
      {({ allow }) => (
        <>
          <Problem error={action.error} />
          {wanted.length + allow.length > 0 && <h2>Hosts</h2>}
          <ul class="group">
            {[...new Set([...allow.filter((rule) => !wanted.includes(rule)), ...wanted])].map(
              (rule) => (
                <li key={rule} class="line">
                  <span class="two-lines">
                    <span class="wrap">{rule}</span>
                    <small>{allow.includes(rule) ? "Allowed" : "Refused"}</small>
                  </span>
                  {allow.includes(rule) ? (
                    <IconButton
                      icon="close"
                      label={`Stop allowing ${rule}`}
                      onClick={() => change("remove", rule)}
                    />
                  ) : (
                    <button
                      type="button"
                      class="button small primary"
                      aria-label={`Allow ${rule}`}
                      onClick={() => change("allow", rule)}
                    >
                      Allow
                    </button>
                  )}
                </li>
              ),
            )}
          </ul>
          {entries.length > 0 ? (
            <>
              <h2>Log</h2>
              <ul class="group">{entries.map(row)}</ul>
            </>
          ) : (
            <Empty icon="shield" title="No traffic yet">
              <p>Every connection that it makes shows here.</p>
            </Empty>
          )}
        </>
      )}
    </Await>
  );
}
