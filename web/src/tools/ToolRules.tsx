// Which tools one agent may call, must ask about, or may not have.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { call, get } from "../api/http";
import type { AgentTool, Verdict } from "../api/types";
import { useAction, useLoad } from "../ui/hooks";
import { Await, Bar, Problem } from "../ui/components";

const WORDS: Record<Verdict, string> = { allow: "Allow", ask: "Ask", deny: "Deny" };

/** Empty if they differ, between tools or between roles. */
function shared(tools: AgentTool[]): Verdict | "" {
  const [first, ...rest] = tools
    .flatMap(({ main, task }) => [main, task])
    .filter((verdict) => verdict !== null);
  return first && rest.every((verdict) => verdict === first) ? first : "";
}

export function Rules({ agent }: { agent: string }): VNode {
  const path = `/api/v1/agents/${encodeURIComponent(agent)}/tools`;
  const [loaded, [changed, setChanged], action] = [
    useLoad(() => get<AgentTool[]>(path), []),
    useState<AgentTool[]>(),
    useAction(),
  ];
  const choice = (pattern: string, tools: AgentTool[]): VNode => (
    <select
      class="verdict"
      aria-label={pattern}
      value={shared(tools)}
      disabled={action.busy}
      onChange={({ currentTarget: { value } }) =>
        action.run(() =>
          call<AgentTool[]>("PATCH", path, { [pattern]: value === "default" ? null : value }).then(
            setChanged,
          ),
        )
      }
    >
      {!shared(tools) && <option value="">Mixed</option>}
      {Object.entries(WORDS).map(([verdict, word]) => (
        <option value={verdict}>{word}</option>
      ))}
      <option value="default">Default</option>
    </select>
  );
  const namespace = (name: string, all: AgentTool[]): VNode => {
    const tools = all.filter((tool) => tool.path.startsWith(`${name}.`));
    return (
      <div class="group" key={name}>
        <div class="line spread">
          <strong class="clip">{name}</strong>
          {choice(name, tools)}
        </div>
        {tools.map((tool) => (
          <div class="line tall">
            <span class="two-lines">
              <span class="clip">{tool.path.slice(name.length + 1)}</span>
              <small class="clip">{tool.description}</small>
            </span>
            {choice(tool.path, [tool])}
          </div>
        ))}
      </div>
    );
  };
  return (
    <>
      <Bar title={`Tools of ${agent}`} back="#/settings" />
      <div class="page stack">
        <p class="note">A change counts at once, for its task agents too.</p>
        <Problem error={action.error} />
        <Await on={loaded}>
          {(first) =>
            [...new Set(first.map((tool) => tool.path.split(".")[0] ?? ""))].map((name) =>
              namespace(name, changed ?? first),
            )
          }
        </Await>
      </div>
    </>
  );
}
