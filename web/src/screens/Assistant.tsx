// The set-up form's fields for the `assistant` preset, and the settings that they give.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { sandboxesWithService } from "../api/sandboxes";
import { hasSecret, saveApiKey } from "../api/secrets";
import type { Agent, Secret } from "../api/types";
import { Field, NO_AUTOCORRECT } from "../ui/forms";
import { type FieldReader, useLoad } from "../ui/hooks";

export const ASSISTANT_PRESET = "assistant";
export const SAVED_KEY_HINT = "One is saved. Leave this empty to use it.";

/** Marks a choice of provider as the name or id of a sandbox that serves a model. */
const SANDBOX_PREFIX = "sandbox:";

interface Provider {
  title: string;
  secret: string;
  host: string;
}

const PROVIDERS: Record<string, Provider> = {
  anthropic: { title: "Anthropic", secret: "ANTHROPIC_API_KEY", host: "api.anthropic.com" },
  openai: { title: "OpenAI", secret: "OPENAI_API_KEY", host: "api.openai.com" },
};

/** Returns the names, or else the ids, of the user's own sandboxes that serve a model. */
async function listModelSandboxes(): Promise<string[]> {
  const sandboxes = await sandboxesWithService("model");
  return sandboxes
    .filter(({ dormouse }) => !dormouse.endUser)
    .map(({ sandboxID, dormouse }) => dormouse.name ?? sandboxID);
}

function CustomServerFields(): VNode {
  return (
    <>
      <Field label="URL" hint="One on this machine or its network must be in [gateway.hosts].">
        <input
          name="url"
          type="url"
          required
          placeholder="http://ollama.local/v1"
          {...NO_AUTOCORRECT}
        />
      </Field>
      <Field label="Model">
        <input name="model" required {...NO_AUTOCORRECT} />
      </Field>
    </>
  );
}

function KeyField({ provider, secrets }: { provider?: Provider; secrets: Secret[] }): VNode {
  const hasKey = hasSecret(secrets, provider?.secret);
  const hint = hasKey ? SAVED_KEY_HINT : "It stays on the server, and never enters the sandbox.";
  return (
    <Field label="API key" hint={hint}>
      <input
        name="key"
        type="password"
        required={provider && !hasKey}
        placeholder={provider?.secret ?? "If it needs one"}
        {...NO_AUTOCORRECT}
      />
    </Field>
  );
}

export function AssistantFields({ secrets }: { secrets: Secret[] }): VNode {
  const [choice, setChoice] = useState("anthropic");
  const { value: modelSandboxes = [] } = useLoad(listModelSandboxes, []);
  const provider = PROVIDERS[choice];
  const isSandbox = choice.startsWith(SANDBOX_PREFIX);
  return (
    <>
      <Field label="Its model is from">
        <select name="maker" onChange={(event) => setChoice(event.currentTarget.value)}>
          {Object.entries(PROVIDERS).map(([api, { title }]) => (
            <option value={api}>{title}</option>
          ))}
          {modelSandboxes.map((name) => (
            <option value={SANDBOX_PREFIX + name}>The sandbox {name}</option>
          ))}
          <option value="other">Ollama, llama.cpp or the like</option>
        </select>
      </Field>
      {!provider && !isSandbox && <CustomServerFields />}
      {!isSandbox && <KeyField provider={provider} secrets={secrets} />}
      <label class="line group">
        <input type="checkbox" name="anywhere" />
        Let it open any site without asking
      </label>
    </>
  );
}

/** Saves the API key if one was typed, and returns the settings of the assistant's agent. */
export async function prepareAssistant(
  field: FieldReader,
  secrets: Secret[],
): Promise<Partial<Agent>> {
  const agent: Partial<Agent> = { harness: "builtin", preset: ASSISTANT_PRESET };
  if (field("anywhere")) agent.allow = ["*"];

  const choice = field("maker");
  if (choice.startsWith(SANDBOX_PREFIX)) {
    return { ...agent, builtin: { sandbox: choice.slice(SANDBOX_PREFIX.length) } };
  }

  const provider = PROVIDERS[choice];
  const url = field("url");
  const key = field("key");
  const host = provider?.host ?? new URL(url).hostname;
  const secret = provider?.secret ?? `MODEL_KEY_${host.toUpperCase().replace(/\W/g, "_")}`;
  if (key) await saveApiKey({ name: secret, value: key, host }, secrets);

  agent.model = field("model") || null;
  if (provider) return { ...agent, builtin: { api: choice } };
  return { ...agent, builtin: { url, secret: key ? secret : null } };
}
