// Secrets, whose values go in and never come out.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { Refused, get, request } from "../api/http";
import type { Secret } from "../api/types";
import { listOf } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Confirm, Field, Sheet, Submit, VERBATIM } from "../ui/components";

/** Makes it or replaces it. With no `hosts`, it keeps those that it has. */
export function saveSecret(name: string, value: string, hosts?: string[]): Promise<unknown> {
  return request("POST", `/secrets/${encodeURIComponent(name)}`, { value, hosts }).catch(
    (error: unknown) => {
      if (!(error instanceof Refused && error.status === 404)) throw error;
      return request("POST", "/secrets", { name, value, hosts });
    },
  );
}

function Editor({ secret, onClose }: { secret: Partial<Secret>; onClose: () => void }): VNode {
  const [action, [deleting, setDeleting]] = [useAction(), useState(false)];
  if (deleting) {
    const work = (): Promise<unknown> => request("DELETE", `/secrets/${secret.name ?? ""}`);
    return (
      <Confirm title={`Delete ${secret.name ?? ""}?`} verb="Delete" work={work} onClose={onClose}>
        Agents that use it lose it at once.
      </Confirm>
    );
  }
  const save = action.submit(async (field) => {
    const [value, hosts] = [field("value"), listOf(field("hosts"))];
    await (secret.name
      ? saveSecret(secret.name, value, hosts)
      : request("POST", "/secrets", { name: field("name"), value, hosts }));
    onClose();
  });
  return (
    <Sheet title={secret.name ?? "New secret"} onClose={onClose}>
      <form class="stack" onSubmit={save}>
        {!secret.name && (
          <Field label="Name" hint="A variable of this name holds its placeholder.">
            <input name="name" required placeholder="GITHUB_TOKEN" {...VERBATIM} />
          </Field>
        )}
        <Field label={secret.name ? "New value" : "Value"}>
          <input name="value" type="password" required {...VERBATIM} />
        </Field>
        <Field label="Hosts" hint="Only these are ever sent it.">
          <input
            name="hosts"
            required
            defaultValue={secret.hosts?.join(", ")}
            placeholder="github.com, api.github.com"
            {...VERBATIM}
          />
        </Field>
        <Submit action={action}>Save</Submit>
      </form>
      {secret.name && (
        <button type="button" class="button danger-text" onClick={() => setDeleting(true)}>
          Delete secret
        </button>
      )}
    </Sheet>
  );
}

export function Secrets(): VNode {
  const [secrets, [editing, edit]] = [
    useLoad(() => get<Secret[]>("/secrets"), []),
    useState<Partial<Secret>>(),
  ];
  return (
    <Await on={secrets}>
      {(all) => (
        <div class="group">
          {all.map((secret) => (
            <button type="button" class="line tall" onClick={() => edit(secret)}>
              <span class="two-lines">
                <span class="clip">{secret.name}</span>
                <small class="clip">{secret.hosts.join(", ")}</small>
              </span>
              <Icon name="next" />
            </button>
          ))}
          <button type="button" class="line action" onClick={() => edit({})}>
            <Icon name="plus" />
            New secret
          </button>
          {editing && (
            <Editor
              secret={editing}
              onClose={() => {
                edit(undefined);
                secrets.reload();
              }}
            />
          )}
        </div>
      )}
    </Await>
  );
}
