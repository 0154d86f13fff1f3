// What a sandbox has tried to reach, and the rules that allow it.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { getJson, requestJson, sandboxPath } from "../api/http";
import { followEvents } from "../api/stream";
import type { Chat, EgressEntry, Policy } from "../api/types";
import { Await, EmptyState, ErrorMessage, IconButton } from "../ui/components";
import { escapeInvisible, formatBytes, formatTime, joinDetails } from "../ui/format";
import { useAbortableEffect, useAction, useLoad } from "../ui/hooks";

const MAX_LOG_ENTRIES = 200;
const MAX_WANTED_RULES = 20;

/** Leaves out open connections, and inspected ones, whose requests have entries of their own. */
function isWorthShowing({ kind, verdict, inspected, open }: EgressEntry): boolean {
  const isCoveredByRequests = kind === "connection" && inspected && verdict === "allowed";
  return !open && !isCoveredByRequests;
}

function summarize(entry: EgressEntry): string {
  if (entry.wanted) return "Not among the hosts and paths that it may reach";
  if (entry.verdict !== "allowed") return entry.reason ?? entry.verdict;
  return joinDetails(
    entry.method && `${entry.method} ${entry.path ?? ""}`,
    entry.status,
    `${formatBytes(entry.sent)} out, ${formatBytes(entry.received)} in`,
    entry.secrets.length > 0 && `with ${entry.secrets.join(", ")}`,
  );
}

/** Follows a sandbox's network log, and returns its latest entries, the newest first. */
function useEgressLog(sandbox: string): EgressEntry[] {
  const [entries, setEntries] = useState<EgressEntry[]>([]);
  useAbortableEffect(
    (stop) => {
      let lastSeq = 0;
      const url = (): string => `${sandboxPath(sandbox)}/egress?follow=true&after=${lastSeq}`;
      const onEvents = (batch: EgressEntry[]): void => {
        lastSeq = batch.at(-1)?.seq ?? lastSeq;
        const newest = batch.filter(isWorthShowing).reverse();
        setEntries((older) => [...newest, ...older].slice(0, MAX_LOG_ENTRIES));
      };
      return followEvents({ url, onEvents }, stop);
    },
    [sandbox],
  );
  return entries;
}

/**
 * Returns the rules that would have allowed refused connections, the oldest first. The list only
 * grows at its end, so that a new row never moves a button from under a thumb.
 */
function useWantedRules(entries: EgressEntry[]): string[] {
  const [rules, setRules] = useState<string[]>([]);
  const unlisted = entries.flatMap(({ wanted }) =>
    wanted && !rules.includes(wanted) ? [wanted] : [],
  );
  if (unlisted.length > 0 && rules.length < MAX_WANTED_RULES) {
    const merged = new Set([...rules, ...unlisted.reverse()]);
    setRules([...merged].slice(0, MAX_WANTED_RULES));
  }
  return rules;
}

type RuleChange = "allow" | "remove";

interface RuleRowProps {
  rule: string;
  isAllowed: boolean;
  onChange: (change: RuleChange, rule: string) => void;
}

function RuleRow({ rule, isAllowed, onChange }: RuleRowProps): VNode {
  return (
    <li class="line">
      <span class="two-lines">
        <span class="wrap">{rule}</span>
        <small>{isAllowed ? "Allowed" : "Refused"}</small>
      </span>
      {isAllowed ? (
        <IconButton
          icon="close"
          label={`Stop allowing ${rule}`}
          onClick={() => onChange("remove", rule)}
        />
      ) : (
        <button
          type="button"
          class="button small primary"
          aria-label={`Allow ${rule}`}
          onClick={() => onChange("allow", rule)}
        >
          Allow
        </button>
      )}
    </li>
  );
}

interface RuleListProps {
  allowed: string[];
  wanted: string[];
  onChange: RuleRowProps["onChange"];
}

function RuleList({ allowed, wanted, onChange }: RuleListProps): VNode {
  // A wanted rule keeps its place in the list once it is allowed.
  const others = allowed.filter((rule) => !wanted.includes(rule));
  const rules = [...new Set([...others, ...wanted])];
  return (
    <>
      {rules.length > 0 && <h2>Hosts</h2>}
      <ul class="group">
        {rules.map((rule) => (
          <RuleRow key={rule} rule={rule} isAllowed={allowed.includes(rule)} onChange={onChange} />
        ))}
      </ul>
    </>
  );
}

function LogRow({ entry }: { entry: EgressEntry }): VNode {
  return (
    <li class="line tall">
      <span class={`lamp lamp-${entry.verdict}`} role="img" aria-label={entry.verdict} />
      <span class="two-lines">
        <span class="clip">
          {escapeInvisible(entry.host)}
          {entry.port !== 443 && `:${entry.port}`}
        </span>
        <small>{escapeInvisible(summarize(entry))}</small>
      </span>
      <small>{formatTime(entry.time)}</small>
    </li>
  );
}

function EgressLog({ entries }: { entries: EgressEntry[] }): VNode {
  if (entries.length === 0) {
    return (
      <EmptyState icon="shield" title="No traffic yet">
        <p>Every connection that it makes shows here.</p>
      </EmptyState>
    );
  }
  return (
    <>
      <h2>Log</h2>
      <ul class="group">
        {entries.map((entry) => (
          <LogRow key={entry.seq} entry={entry} />
        ))}
      </ul>
    </>
  );
}

export function Network({ chat: { sandbox } }: { chat: Chat }): VNode {
  const policyPath = `${sandboxPath(sandbox)}/policy`;
  const policy = useLoad(() => getJson<Policy>(policyPath), [policyPath]);
  const entries = useEgressLog(sandbox);
  const wanted = useWantedRules(entries);
  const action = useAction();

  const changeRule = (change: RuleChange, rule: string): void =>
    action.run(async () => {
      await requestJson("PATCH", policyPath, { [change]: [rule] });
      policy.reload();
    });

  return (
    <Await on={policy}>
      {({ allow = [] }) => (
        <>
          <ErrorMessage error={action.error} />
          <RuleList allowed={allow} wanted={wanted} onChange={changeRule} />
          <EgressLog entries={entries} />
        </>
      )}
    </Await>
  );
}
