// Agents' recipes. A change is for new chats.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { get, request } from "../api/http";
import type { Agent, Secret } from "../api/types";
import { harnessName, listOf } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Confirm, Field, Sheet, Submit, VERBATIM } from "../ui/components";

function Editor({ agent, onClose }: { agent: Agent; onClose: () => void }): VNode {
  const [action, [deleting, setDeleting], path] = [
    useAction(),
    useState(false),
    `/api/v1/agents/${agent.name}`,
  ];
  const secrets = useLoad(() => get<Secret[]>("/secrets"), []);
  if (deleting) {
    return (
      <Confirm
        title={`Delete ${agent.name}?`}
        verb="Delete"
        work={() => request("DELETE", path)}
        onClose={onClose}
      >
        Its chats stay, and go on working.
      </Confirm>
    );
  }
  const save = action.submit(async (field) => {
    const changed: Agent = {
      ...agent,
      model: field("model") || null,
      instructions: field("instructions") || null,
      // They may have changed since this was loaded.
      tools: undefined,
      approve: field("ask") ? "ask" : "auto",
      memory: Boolean(field("memory")),
      allow: listOf(field("allow")),
      deny: listOf(field("deny")),
      secrets: listOf(field("secrets")),
      idle_seconds: Math.round(Number(field("idle")) * 60) || null,
      ram_mib: Math.round(Number(field("ram")) * 1024) || null,
    };
    await request("PUT", path, changed).then(onClose);
  });
  const number = {
    type: "number",
    inputMode: "decimal",
    step: "any",
    min: 0,
    placeholder: "Default",
  } as const;
  return (
    <Sheet title={agent.name} onClose={onClose}>
      <Await on={secrets}>
        {(all) => (
          <form class="stack" onSubmit={save}>
            <Field label="Model">
              <input
                name="model"
                defaultValue={agent.model ?? ""}
                placeholder="The harness’s own"
                {...VERBATIM}
              />
            </Field>
            <Field label="Instructions">
              <textarea name="instructions" rows={3} defaultValue={agent.instructions ?? ""} />
            </Field>
            <div class="group">
              <label class="line">
                <input type="checkbox" name="ask" defaultChecked={agent.approve !== "auto"} />
                Ask before it acts
              </label>
              <label class="line">
                <input type="checkbox" name="memory" defaultChecked={agent.memory} />
                Give it your memory
              </label>
              {all.map(({ name }) => (
                <label class="line">
                  <input
                    type="checkbox"
                    name="secrets"
                    value={name}
                    defaultChecked={agent.secrets?.includes(name)}
                  />
                  <span class="clip">Give it {name}</span>
                </label>
              ))}
            </div>
            <Field
              label="May also reach"
              hint="One a line: example.com, *.example.com, packages, or * for any public host."
            >
              <textarea
                name="allow"
                rows={3}
                defaultValue={agent.allow?.join("\n")}
                {...VERBATIM}
              />
            </Field>
            <Field label="May never reach">
              <textarea name="deny" rows={1} defaultValue={agent.deny?.join("\n")} {...VERBATIM} />
            </Field>
            <div class="pair">
              <Field label="Sleeps after (min)">
                <input
                  name="idle"
                  defaultValue={agent.idle_seconds ? String(agent.idle_seconds / 60) : ""}
                  {...number}
                />
              </Field>
              <Field label="RAM (GiB)">
                <input
                  name="ram"
                  defaultValue={agent.ram_mib ? String(agent.ram_mib / 1024) : ""}
                  {...number}
                />
              </Field>
            </div>
            <Submit action={action}>Save for new chats</Submit>
          </form>
        )}
      </Await>
      <a class="button" href={`#/tools/${agent.name}`}>
        Its tools
      </a>
      <button type="button" class="button danger-text" onClick={() => setDeleting(true)}>
        Delete agent
      </button>
    </Sheet>
  );
}

export function Agents(): VNode {
  const [agents, [editing, edit]] = [
    useLoad(() => get<Agent[]>("/api/v1/agents"), []),
    useState<Agent>(),
  ];
  return (
    <Await on={agents}>
      {(all) => (
        <div class="group">
          {all
            .filter(({ name }) => name !== "shell")
            .map((agent) => (
              <button type="button" class="line tall" onClick={() => edit(agent)}>
                <span class="two-lines">
                  <span class="clip">{agent.name}</span>
                  <small>
                    {harnessName(agent.harness)} ·{" "}
                    {agent.approve === "auto" ? "acts by itself" : "asks first"}
                  </small>
                </span>
                <Icon name="next" />
              </button>
            ))}
          <a class="line action" href="#/setup">
            <Icon name="plus" />
            New agent
          </a>
          {editing && (
            <Editor
              agent={editing}
              onClose={() => {
                edit(undefined);
                agents.reload();
              }}
            />
          )}
        </div>
      )}
    </Await>
  );
}
