// From nothing to a working agent: a harness, a key, and a chat.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { get, request } from "../api/http";
import type { Agent, Harness, Secret } from "../api/types";
import { redirect } from "../state/route";
import { loadSession, session } from "../state/session";
import { harnessName } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Await, Bar, CertificateProblem, Field, Submit, VERBATIM } from "../ui/components";
import { ASSISTANT, AssistantFields, assistantOf } from "./Assistant";
import { type Progress, ProgressBar, build, ensureTemplate, startChat } from "./startChat";
import { saveSecret } from "./Secrets";

const PRESET: Harness = { name: ASSISTANT, installed: true, secret: null, host: null };

function about({ name, host, installed }: Harness): string {
  if (name === ASSISTANT) return "Answers at once, remembers you, and uses your accounts";
  if (name === "shell") return "No model: each message is a command";
  return [
    host ? `Uses ${host}` : "Added by the operator",
    installed ? "installed" : "will be installed",
  ].join(" · ");
}

function Form({ agents, secrets }: { agents: Agent[]; secrets: Secret[] }): VNode {
  const usable =
    session.value?.harnesses.filter(({ installed }) => installed || session.value?.operator) ?? [];
  const offered = [PRESET, ...usable.filter(({ name }) => name !== ASSISTANT)];
  const [[chosen, choose], [progress, show], action] = [
    useState(offered[0]?.name),
    useState<Progress>(),
    useAction(),
  ];
  const [made, setMade] = useState<string>();
  const harness = offered.find(({ name }) => name === chosen);
  const hasKey = secrets.some(({ name }) => name === harness?.secret);
  const names = Array.from(
    { length: agents.length + 1 },
    (_, number) => `${chosen ?? ""}${number > 0 ? `-${number + 1}` : ""}`,
  );
  const free = names.find((name) => !agents.some((agent) => agent.name === name));

  const submit = action.submit(async (field) => {
    if (!harness) return;
    if (field("key") && harness.secret && harness.host)
      await saveSecret(harness.secret, field("key"), hasKey ? undefined : [harness.host]);
    if (!harness.installed) {
      await build(
        `Installing ${harnessName(harness.name)}`,
        `/api/v1/harnesses/${harness.name}/install`,
        show,
      );
      await loadSession();
    }
    const agent: Agent = {
      name: field("name"),
      harness: harness.name,
      allow: field("packages") ? ["@packages"] : [],
    };
    if (harness === PRESET) Object.assign(agent, await assistantOf(field, secrets));
    if (field("desktop")) await ensureTemplate((agent.template = "desktop"), show);
    // A second try goes on from where the first one failed.
    if (made !== agent.name) await request("POST", "/api/v1/agents", agent);
    setMade(agent.name);
    if (field("repository")) redirect(`#/new/with/${encodeURIComponent(agent.name)}`);
    else await startChat(agent.name, show);
  });
  return (
    <form class="stack" onSubmit={submit}>
      <fieldset class="stack" disabled={action.busy}>
        <h2 id="harness">Kind</h2>
        <div class="group" role="radiogroup" aria-labelledby="harness">
          {offered.map((one) => (
            <label class="line tall">
              <input
                type="radio"
                name="harness"
                checked={one === harness}
                onChange={() => choose(one.name)}
              />
              <span class="two-lines">
                <span>{harnessName(one.name)}</span>
                <small>{about(one)}</small>
              </span>
            </label>
          ))}
        </div>
        {harness === PRESET && <AssistantFields secrets={secrets} />}
        {harness?.secret && (
          <Field
            label="API key"
            hint={
              hasKey
                ? "One is saved. Leave this empty to use it."
                : `The agent never sees it: only ${harness.host ?? ""} does. To use a subscription, leave it empty and sign in with /opt/harness/launch in the box’s terminal.`
            }
          >
            <input name="key" type="password" placeholder={harness.secret} {...VERBATIM} />
          </Field>
        )}
        <Field label="Name">
          <input key={free} name="name" required defaultValue={free} {...VERBATIM} />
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
  const known = useLoad(
    () => Promise.all([get<Agent[]>("/api/v1/agents"), get<Secret[]>("/secrets"), loadSession()]),
    [],
  );
  return (
    <>
      <Bar title="New agent" back="#/" />
      <div class="page">
        <CertificateProblem />
        <Await on={known}>
          {([agents, secrets]) => <Form agents={agents} secrets={secrets} />}
        </Await>
      </div>
    </>
  );
}
