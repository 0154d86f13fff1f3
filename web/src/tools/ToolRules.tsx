// Which tools one agent may call, must ask about, or may not have.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { AGENTS_PATH, getJson, requestJson } from "../api/http";
import type { AgentTool, Verdict } from "../api/types";
import { Await, ErrorMessage, TopBar } from "../ui/components";
import { useAction, useLoad } from "../ui/hooks";
import { TwoLines } from "../ui/rows";

const VERDICT_LABELS: Record<Verdict, string> = { allow: "Allow", ask: "Ask", deny: "Deny" };

/** Returns the verdict that all these tools have in both roles, unless they differ. */
function commonVerdict(tools: AgentTool[]): Verdict | undefined {
  const verdicts = tools.flatMap(({ main, task }) => [main, task]);
  const [first, ...rest] = verdicts.filter(Boolean);
  return first && rest.every((verdict) => verdict === first) ? first : undefined;
}

function namespacesOf(tools: AgentTool[]): string[] {
  const namespaces = tools.map(({ path }) => path.split(".")[0] ?? "");
  return [...new Set(namespaces)];
}

interface RuleProps {
  /** A tool's path, or a namespace. */
  pattern: string;
  /** The tools that the pattern covers. */
  tools: AgentTool[];
  disabled: boolean;
  onChange: (pattern: string, choice: string) => void;
}

function VerdictSelect({ pattern, tools, disabled, onChange }: RuleProps): VNode {
  const current = commonVerdict(tools);
  return (
    <select
      class="verdict"
      aria-label={pattern}
      value={current ?? ""}
      disabled={disabled}
      onChange={(event) => onChange(pattern, event.currentTarget.value)}
    >
      {!current && <option value="">Mixed</option>}
      {Object.entries(VERDICT_LABELS).map(([verdict, label]) => (
        <option value={verdict}>{label}</option>
      ))}
      <option value="default">Default</option>
    </select>
  );
}

function Namespace({ pattern: namespace, tools, ...select }: RuleProps): VNode {
  return (
    <div class="group">
      <div class="line spread">
        <strong class="clip">{namespace}</strong>
        <VerdictSelect pattern={namespace} tools={tools} {...select} />
      </div>
      {tools.map((tool) => (
        <div class="line tall">
          <TwoLines title={tool.path.slice(namespace.length + 1)} detail={tool.description} />
          <VerdictSelect pattern={tool.path} tools={[tool]} {...select} />
        </div>
      ))}
    </div>
  );
}

export function ToolRules({ agent }: { agent: string }): VNode {
  const path = `${AGENTS_PATH}/${encodeURIComponent(agent)}/tools`;
  const initial = useLoad(() => getJson<AgentTool[]>(path), []);
  const [updated, setUpdated] = useState<AgentTool[]>();
  const action = useAction();

  const setRule = (pattern: string, choice: string): void =>
    action.run(async () => {
      const verdict = choice === "default" ? null : choice;
      setUpdated(await requestJson<AgentTool[]>("PATCH", path, { [pattern]: verdict }));
    });

  const renderNamespaces = (initialTools: AgentTool[]): VNode[] => {
    const tools = updated ?? initialTools;
    return namespacesOf(initialTools).map((namespace) => (
      <Namespace
        key={namespace}
        pattern={namespace}
        tools={tools.filter((tool) => tool.path.startsWith(`${namespace}.`))}
        disabled={action.busy}
        onChange={setRule}
      />
    ));
  };

  return (
    <>
      <TopBar title={`Tools of ${agent}`} back="#/settings" />
      <div class="page stack">
        <p class="note">A change counts at once, for its task agents too.</p>
        <ErrorMessage error={action.error} />
        <Await on={initial}>{renderNamespaces}</Await>
      </div>
    </>
  );
}
