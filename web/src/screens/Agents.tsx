// Lists and edits agents' settings. A change applies to new chats only.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { AGENTS_PATH, getJson, request } from "../api/http";
import { listSecrets } from "../api/secrets";
import type { Agent, Secret } from "../api/types";
import { Await, DangerButton } from "../ui/components";
import { Confirm, Sheet } from "../ui/dialogs";
import { harnessName, splitList } from "../ui/format";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { type FieldReader, useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";

const SECONDS_PER_MINUTE = 60;
const MIB_PER_GIB = 1024;

const NUMBER_INPUT = {
  type: "number",
  inputMode: "decimal",
  step: "any",
  min: 0,
  placeholder: "Default",
} as const;

/** Converts a setting to the larger unit in which it is typed. One that is not set is empty. */
function toLargerUnit(value: number | null | undefined, factor: number): string {
  return value ? String(value / factor) : "";
}

function fromLargerUnit(typed: string, factor: number): number | null {
  return Math.round(Number(typed) * factor) || null;
}

function readAgentForm(agent: Agent, field: FieldReader): Agent {
  return {
    ...agent,
    model: field("model") || null,
    instructions: field("instructions") || null,
    // The rules for tools may have changed since the agent was loaded, so they are not sent.
    tools: undefined,
    approve: field("ask") ? "ask" : "auto",
    memory: Boolean(field("memory")),
    allow: splitList(field("allow")),
    deny: splitList(field("deny")),
    secrets: splitList(field("secrets")),
    idle_seconds: fromLargerUnit(field("idle"), SECONDS_PER_MINUTE),
    ram_mib: fromLargerUnit(field("ram"), MIB_PER_GIB),
  };
}

function AgentFields({ agent, secrets }: { agent: Agent; secrets: Secret[] }): VNode {
  const idleMinutes = toLargerUnit(agent.idle_seconds, SECONDS_PER_MINUTE);
  const ramGib = toLargerUnit(agent.ram_mib, MIB_PER_GIB);
  return (
    <>
      <Field label="Model">
        <input
          name="model"
          defaultValue={agent.model ?? ""}
          placeholder="The harness’s own"
          {...NO_AUTOCORRECT}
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
        {secrets.map(({ name }) => (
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
          {...NO_AUTOCORRECT}
        />
      </Field>
      <Field label="May never reach">
        <textarea name="deny" rows={1} defaultValue={agent.deny?.join("\n")} {...NO_AUTOCORRECT} />
      </Field>
      <div class="pair">
        <Field label="Sleeps after (min)">
          <input name="idle" defaultValue={idleMinutes} {...NUMBER_INPUT} />
        </Field>
        <Field label="RAM (GiB)">
          <input name="ram" defaultValue={ramGib} {...NUMBER_INPUT} />
        </Field>
      </div>
    </>
  );
}

function AgentEditor({ agent, onClose }: { agent: Agent; onClose: () => void }): VNode {
  const action = useAction();
  const [isDeleting, setDeleting] = useState(false);
  const secrets = useLoad(listSecrets, []);
  const path = `${AGENTS_PATH}/${agent.name}`;

  if (isDeleting) {
    return (
      <Confirm
        title={`Delete ${agent.name}?`}
        verb="Delete"
        onConfirm={() => request("DELETE", path)}
        onClose={onClose}
      >
        Its chats stay, and go on working.
      </Confirm>
    );
  }

  const save = action.submit(async (field) => {
    await request("PUT", path, readAgentForm(agent, field));
    onClose();
  });
  return (
    <Sheet title={agent.name} onClose={onClose}>
      <Await on={secrets}>
        {(loaded) => (
          <form class="stack" onSubmit={save}>
            <AgentFields agent={agent} secrets={loaded} />
            <Submit action={action}>Save for new chats</Submit>
          </form>
        )}
      </Await>
      <a class="button" href={`#/tools/${agent.name}`}>
        Its tools
      </a>
      <DangerButton onClick={() => setDeleting(true)}>Delete agent</DangerButton>
    </Sheet>
  );
}

function AgentRow({ agent, onClick }: { agent: Agent; onClick: () => void }): VNode {
  const approvalMode = agent.approve === "auto" ? "acts by itself" : "asks first";
  return (
    <button type="button" class="line tall" onClick={onClick}>
      <span class="two-lines">
        <span class="clip">{agent.name}</span>
        <small>
          {harnessName(agent.harness)} · {approvalMode}
        </small>
      </span>
      <Icon name="next" />
    </button>
  );
}

async function listEditableAgents(): Promise<Agent[]> {
  const agents = await getJson<Agent[]>(AGENTS_PATH);
  return agents.filter(({ name }) => name !== "shell");
}

export function Agents(): VNode {
  const agents = useLoad(listEditableAgents, []);
  const [editing, setEditing] = useState<Agent>();
  const close = (): void => {
    setEditing(undefined);
    agents.reload();
  };
  return (
    <Await on={agents}>
      {(loaded) => (
        <div class="group">
          {loaded.map((agent) => (
            <AgentRow agent={agent} onClick={() => setEditing(agent)} />
          ))}
          <a class="line action" href="#/setup">
            <Icon name="plus" />
            New agent
          </a>
          {editing && <AgentEditor agent={editing} onClose={close} />}
        </div>
      )}
    </Await>
  );
}
