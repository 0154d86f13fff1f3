// The form that leads from nothing to a working agent: a harness, a key, and a chat.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { AGENTS_PATH, getJson, request } from "../api/http";
import { hasSecret, listSecrets, saveApiKey } from "../api/secrets";
import type { Agent, Harness, Secret } from "../api/types";
import { redirect } from "../state/route";
import { loadSession, session } from "../state/session";
import { Await, CertificateProblem, TopBar } from "../ui/components";
import { harnessName, joinDetails } from "../ui/format";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { type FieldReader, useAction, useLoad } from "../ui/hooks";
import { ASSISTANT_PRESET, AssistantFields, prepareAssistant, SAVED_KEY_HINT } from "./Assistant";
import {
  ensureTemplate,
  type OnProgress,
  type Progress,
  ProgressBar,
  runBuild,
  startChat,
} from "./startChat";

/** The assistant preset, which the form offers as if it were a harness. */
const ASSISTANT: Harness = { name: ASSISTANT_PRESET, installed: true, secret: null, host: null };

/** Returns the harnesses that the user can choose. Only the operator can install one. */
function offeredHarnesses(): Harness[] {
  const { harnesses = [], operator } = session.value ?? {};
  const usable = harnesses.filter(({ installed }) => installed || operator);
  return [ASSISTANT, ...usable.filter(({ name }) => name !== ASSISTANT_PRESET)];
}

function describeHarness({ name, host, installed }: Harness): string {
  if (name === ASSISTANT_PRESET) return "Answers at once, remembers you, and uses your accounts";
  if (name === "shell") return "No model: each message is a command";
  return joinDetails(
    host ? `Uses ${host}` : "Added by the operator",
    installed ? "installed" : "will be installed",
  );
}

/** Returns the first of `base`, `base-2`, `base-3` and so on that no agent has as its name. */
function unusedName(base: string, agents: Agent[]): string {
  const taken = new Set(agents.map(({ name }) => name));
  let name = base;
  for (let suffix = 2; taken.has(name); suffix++) name = `${base}-${suffix}`;
  return name;
}

/** Saves the key, installs or builds what the agent needs, and returns the agent's settings. */
async function prepareAgent(
  harness: Harness,
  field: FieldReader,
  secrets: Secret[],
  onProgress: OnProgress,
): Promise<Agent> {
  const key = field("key");
  if (key && harness.secret && harness.host) {
    await saveApiKey({ name: harness.secret, value: key, host: harness.host }, secrets);
  }

  if (!harness.installed) {
    const title = `Installing ${harnessName(harness.name)}`;
    await runBuild(title, `/api/v1/harnesses/${harness.name}/install`, onProgress);
    await loadSession();
  }

  const agent: Agent = {
    name: field("name"),
    harness: harness.name,
    allow: field("packages") ? ["@packages"] : [],
  };
  if (harness === ASSISTANT) Object.assign(agent, await prepareAssistant(field, secrets));
  if (field("desktop")) {
    agent.template = "desktop";
    await ensureTemplate("desktop", onProgress);
  }
  return agent;
}

interface HarnessPickerProps {
  harnesses: Harness[];
  selected?: Harness;
  onSelect: (name: string) => void;
}

function HarnessPicker({ harnesses, selected, onSelect }: HarnessPickerProps): VNode {
  return (
    <>
      <h2 id="harness">Kind</h2>
      <div class="group" role="radiogroup" aria-labelledby="harness">
        {harnesses.map((harness) => (
          <label class="line tall">
            <input
              type="radio"
              name="harness"
              checked={harness === selected}
              onChange={() => onSelect(harness.name)}
            />
            <span class="two-lines">
              <span>{harnessName(harness.name)}</span>
              <small>{describeHarness(harness)}</small>
            </span>
          </label>
        ))}
      </div>
    </>
  );
}

function keyHint(harness: Harness, secrets: Secret[]): string {
  if (hasSecret(secrets, harness.secret)) return SAVED_KEY_HINT;
  return (
    `The agent never sees it: only ${harness.host ?? ""} does. To use a subscription, ` +
    "leave it empty and sign in with /opt/harness/launch in the box’s terminal."
  );
}

function SetupForm({ agents, secrets }: { agents: Agent[]; secrets: Secret[] }): VNode {
  const [selectedName, setSelectedName] = useState(ASSISTANT.name);
  const [progress, setProgress] = useState<Progress>();
  // Set once the agent exists, so that a second try goes on from where the first one failed.
  const [createdName, setCreatedName] = useState<string>();
  const action = useAction();

  const harnesses = offeredHarnesses();
  const harness = harnesses.find(({ name }) => name === selectedName);
  const suggestedName = unusedName(selectedName, agents);

  const create = action.submit(async (field) => {
    if (!harness) return;
    const agent = await prepareAgent(harness, field, secrets, setProgress);
    if (createdName !== agent.name) await request("POST", AGENTS_PATH, agent);
    setCreatedName(agent.name);

    if (field("repository")) redirect(`#/new/with/${encodeURIComponent(agent.name)}`);
    else await startChat(agent.name, setProgress);
  });

  return (
    <form class="stack" onSubmit={create}>
      <fieldset class="stack" disabled={action.busy}>
        <HarnessPicker harnesses={harnesses} selected={harness} onSelect={setSelectedName} />
        {harness === ASSISTANT && <AssistantFields secrets={secrets} />}
        {harness?.secret && (
          <Field label="API key" hint={keyHint(harness, secrets)}>
            <input name="key" type="password" placeholder={harness.secret} {...NO_AUTOCORRECT} />
          </Field>
        )}
        <Field label="Name">
          <input
            key={suggestedName}
            name="name"
            required
            defaultValue={suggestedName}
            {...NO_AUTOCORRECT}
          />
        </Field>
        <label class="line group">
          <input type="checkbox" name="packages" defaultChecked />
          Let it download packages
        </label>
        <label class="line group">
          <input type="checkbox" name="desktop" />
          Give it a desktop
        </label>
        <label class="line group">
          <input type="checkbox" name="repository" /> Start with a git repository
        </label>
      </fieldset>
      <ProgressBar progress={progress} />
      <Submit action={action}>Create the agent</Submit>
    </form>
  );
}

export function Setup(): VNode {
  // The session is loaded again because it says which harnesses are installed.
  const existing = useLoad(
    () => Promise.all([getJson<Agent[]>(AGENTS_PATH), listSecrets(), loadSession()]),
    [],
  );
  return (
    <>
      <TopBar title="New agent" back="#/" />
      <div class="page">
        <CertificateProblem />
        <Await on={existing}>
          {([agents, secrets]) => <SetupForm agents={agents} secrets={secrets} />}
        </Await>
      </div>
    </>
  );
}
