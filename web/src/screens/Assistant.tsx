// The fields of the `assistant` preset, and the agent that they make.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { serving } from "../api/sandboxes";
import type { Agent, Secret } from "../api/types";
import { useLoad } from "../ui/hooks";
import { Field, VERBATIM } from "../ui/components";
import { saveSecret } from "./Secrets";

export const ASSISTANT = "assistant";
/** Comes before a sandbox's name or id. */
const INSIDE = "sandbox:";

const MAKERS: Record<string, { title: string; secret: string; host: string } | undefined> = {
  anthropic: { title: "Anthropic", secret: "ANTHROPIC_API_KEY", host: "api.anthropic.com" },
  openai: { title: "OpenAI", secret: "OPENAI_API_KEY", host: "api.openai.com" },
};

export function AssistantFields({ secrets }: { secrets: Secret[] }): VNode {
  const [chosen, choose] = useState("anthropic");
  const [maker, isInside] = [MAKERS[chosen], chosen.startsWith(INSIDE)];
  const models =
    useLoad(() => serving("model"), []).value?.filter(({ dormouse }) => !dormouse.endUser) ?? [];
  const hasKey = secrets.some(({ name }) => name === maker?.secret);
  return (
    <>
      <Field label="Its model is from">
        <select name="maker" onChange={({ currentTarget }) => choose(currentTarget.value)}>
          {Object.entries(MAKERS).map(([api, one]) => (
            <option value={api}>{one?.title}</option>
          ))}
          {models.map(({ sandboxID, dormouse }) => (
            <option value={INSIDE + (dormouse.name ?? sandboxID)}>
              The sandbox {dormouse.name ?? sandboxID}
            </option>
          ))}
          <option value="other">Ollama, llama.cpp or the like</option>
        </select>
      </Field>
      {!maker && !isInside && (
        <>
          <Field label="URL" hint="One on this machine or its network must be in [gateway.hosts].">
            <input
              name="url"
              type="url"
              required
              placeholder="http://ollama.local/v1"
              {...VERBATIM}
            />
          </Field>
          <Field label="Model">
            <input name="model" required {...VERBATIM} />
          </Field>
        </>
      )}
      {!isInside && (
        <Field
          label="API key"
          hint={
            hasKey
              ? "One is saved. Leave this empty to use it."
              : "It stays on the server, and never enters the sandbox."
          }
        >
          <input
            name="key"
            type="password"
            required={maker && !hasKey}
            placeholder={maker?.secret ?? "If it needs one"}
            {...VERBATIM}
          />
        </Field>
      )}
      <label class="line group">
        <input type="checkbox" name="anywhere" />
        Let it open any site without asking
      </label>
    </>
  );
}

/** Saves its key first. */
export async function assistantOf(
  field: (name: string) => string,
  secrets: Secret[],
): Promise<Partial<Agent>> {
  const agent: Partial<Agent> = {
    harness: "builtin",
    preset: ASSISTANT,
    ...(field("anywhere") && { allow: ["*"] }),
  };
  if (field("maker").startsWith(INSIDE))
    return { ...agent, builtin: { sandbox: field("maker").slice(INSIDE.length) } };
  const [maker, url] = [MAKERS[field("maker")], field("url")];
  const host = maker?.host ?? new URL(url).hostname;
  const secret = maker?.secret ?? `MODEL_KEY_${host.toUpperCase().replace(/\W/g, "_")}`;
  if (field("key"))
    await saveSecret(
      secret,
      field("key"),
      secrets.some(({ name }) => name === secret) ? undefined : [host],
    );
  return {
    ...agent,
    model: field("model") || null,
    builtin: maker ? { api: field("maker") } : { url, secret: field("key") ? secret : null },
  };
}
