// The audit log of the tools that agents have called.

import type { VNode } from "preact";
import { getJson } from "../api/http";
import type { ToolCall } from "../api/types";
import { Await, EmptyState, TopBar } from "../ui/components";
import { Disclosure } from "../ui/Disclosure";
import { EndUser } from "../ui/EndUser";
import { escapeInvisible, formatTime, joinDetails } from "../ui/format";
import { useLoad } from "../ui/hooks";

function formatArgumentsAndError(call: ToolCall): string {
  const json = JSON.stringify(call.arguments, null, 2);
  return [json, call.error ?? ""].join("\n").trim();
}

function CallEntry({ call }: { call: ToolCall }): VNode {
  const summary = (
    <>
      <span class="clip">{call.path}</span>
      <EndUser id={call.end_user} />
      <small class="tag">{call.status}</small>
    </>
  );
  return (
    <Disclosure class="tool" summary={summary}>
      {() => (
        <>
          <p class="note">{joinDetails(call.agent, call.role, formatTime(call.created_at))}</p>
          <pre>{escapeInvisible(formatArgumentsAndError(call))}</pre>
        </>
      )}
    </Disclosure>
  );
}

export function CallLog(): VNode {
  const calls = useLoad(() => getJson<ToolCall[]>("/api/v1/calls?limit=200"), []);
  return (
    <>
      <TopBar title="Calls of tools" back="#/settings" />
      <div class="page stack">
        <Await on={calls}>
          {(loaded) => {
            if (loaded.length === 0) return <EmptyState title="No calls yet" />;
            return loaded.map((call) => <CallEntry key={call.id} call={call} />);
          }}
        </Await>
      </div>
    </>
  );
}
