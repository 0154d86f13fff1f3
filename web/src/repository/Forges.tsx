// Accounts at forges, whose tokens go in and never come out.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { UNHURRIED, get, request } from "../api/http";
import type { Forge } from "../api/types";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Confirm, Field, Sheet, Submit, VERBATIM } from "../ui/components";

export const FORGES = "/api/v1/forges";

export function ForgeEditor({
  forge,
  onClose,
}: {
  forge: Partial<Forge>;
  onClose: () => void;
}): VNode {
  const [action, [deleting, setDeleting]] = [useAction(), useState(false)];
  if (deleting) {
    const work = (): Promise<unknown> =>
      request("DELETE", `${FORGES}/${encodeURIComponent(forge.name ?? "")}`);
    return (
      <Confirm
        title={`Disconnect ${forge.name ?? ""}?`}
        verb="Disconnect"
        work={work}
        onClose={onClose}
      >
        Its chats keep their clones, and can no longer fetch or push.
      </Confirm>
    );
  }
  const save = action.submit(async (field) => {
    const [url, token] = [forge.url ?? field("url"), field("token")];
    await request(
      "POST",
      FORGES,
      { url, token, git_name: field("name"), git_email: field("email") },
      UNHURRIED,
    );
    onClose();
  });
  return (
    <Sheet title={forge.name ?? "Connect a forge"} onClose={onClose}>
      <form class="stack" onSubmit={save}>
        {!forge.name && (
          <Field label="Address" hint="GitHub, or your own GitHub Enterprise, Gitea or Forgejo.">
            <input name="url" required defaultValue="github.com" inputMode="url" {...VERBATIM} />
          </Field>
        )}
        <Field
          label={forge.name ? "New token" : "Token"}
          hint="Let it write code and pull requests. No agent sees it: each can only read its one repository and push to its own branches. A push that changes CI asks you first."
        >
          <input name="token" type="password" required {...VERBATIM} />
        </Field>
        <div class="pair">
          <Field label="Name on commits">
            <input name="name" defaultValue={forge.git_name} placeholder="The account’s" />
          </Field>
          <Field label="Email on commits">
            <input
              name="email"
              defaultValue={forge.git_email}
              placeholder="The account’s"
              inputMode="email"
              {...VERBATIM}
            />
          </Field>
        </div>
        <Submit action={action}>Connect</Submit>
      </form>
      {forge.name && (
        <button type="button" class="button danger-text" onClick={() => setDeleting(true)}>
          Disconnect
        </button>
      )}
    </Sheet>
  );
}

export function Forges(): VNode {
  const [forges, [editing, edit]] = [
    useLoad(() => get<Forge[]>(FORGES), []),
    useState<Partial<Forge>>(),
  ];
  const close = (): void => {
    edit(undefined);
    forges.reload();
  };
  return (
    <Await on={forges}>
      {(all) => (
        <div class="group">
          {all.map((forge) => (
            <button type="button" class="line tall" onClick={() => edit(forge)}>
              <span class="two-lines">
                <span class="clip">{forge.name}</span>
                <small class="clip">{forge.login}</small>
              </span>
              <Icon name="next" />
            </button>
          ))}
          <button type="button" class="line action" onClick={() => edit({})}>
            <Icon name="plus" /> Connect a forge
          </button>
          {editing && <ForgeEditor forge={editing} onClose={close} />}
        </div>
      )}
    </Await>
  );
}
