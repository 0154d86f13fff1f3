// The audit log of calls.

import type { VNode } from "preact";
import { get } from "../api/http";
import type { ToolCall } from "../api/types";
import { Folded } from "../chat/TranscriptItem";
import { EndUser } from "../ui/EndUser";
import { revealed, when } from "../ui/format";
import { useLoad } from "../ui/hooks";
import { Await, Bar, Empty } from "../ui/components";

function Entry({ call }: { call: ToolCall }): VNode {
  const summary = (
    <>
      <span class="clip">{call.path}</span>
      <EndUser id={call.end_user} />
      <small class="tag">{call.status}</small>
    </>
  );
  const inside = (): VNode => (
    <>
      <p class="note">
        {[call.agent, call.role, when(call.created_at)].filter(Boolean).join(" · ")}
      </p>
      <pre>
        {revealed([JSON.stringify(call.arguments, null, 2), call.error ?? ""].join("\n").trim())}
      </pre>
    </>
  );
  return <Folded kind="tool" summary={summary} inside={inside} />;
}

export function Calls(): VNode {
  const calls = useLoad(() => get<ToolCall[]>("/api/v1/calls?limit=200"), []);
  return (
    <>
      <Bar title="Calls of tools" back="#/settings" />
      <div class="page stack">
        <Await on={calls}>
          {(all) =>
            all.length > 0 ? (
              all.map((call) => <Entry key={call.id} call={call} />)
            ) : (
              <Empty title="No calls yet" />
            )
          }
        </Await>
      </div>
    </>
  );
}
