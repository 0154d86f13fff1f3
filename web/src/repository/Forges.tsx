// Accounts at forges, such as GitHub. Their tokens go to the server and never come back.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { getJson, NO_TIMEOUT, request } from "../api/http";
import type { Forge } from "../api/types";
import { Await, DangerButton } from "../ui/components";
import { Confirm, Sheet } from "../ui/dialogs";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { ItemRow } from "../ui/rows";
import { forgePath, FORGES_PATH } from "./api";

const TOKEN_HINT =
  "Let it write code and pull requests. No agent sees it: each can only read its one repository " +
  "and push to its own branches. A push that changes CI asks you first.";

interface ForgeEditorProps {
  /** A forge with no name is a new one. */
  forge: Partial<Forge>;
  onClose: () => void;
}

export function ForgeEditor({ forge, onClose }: ForgeEditorProps): VNode {
  const { name } = forge;
  const action = useAction();
  const [isDeleting, setDeleting] = useState(false);

  if (name && isDeleting) {
    return (
      <Confirm
        title={`Disconnect ${name}?`}
        verb="Disconnect"
        onConfirm={() => request("DELETE", forgePath(name))}
        onClose={onClose}
      >
        Its chats keep their clones, and can no longer fetch or push.
      </Confirm>
    );
  }

  const save = action.submit(async (field) => {
    const account = {
      url: forge.url ?? field("url"),
      token: field("token"),
      git_name: field("name"),
      git_email: field("email"),
    };
    await request("POST", FORGES_PATH, account, NO_TIMEOUT);
    onClose();
  });
  return (
    <Sheet title={name ?? "Connect a forge"} onClose={onClose}>
      <form class="stack" onSubmit={save}>
        {!name && (
          <Field label="Address" hint="GitHub, or your own GitHub Enterprise, Gitea or Forgejo.">
            <input
              name="url"
              required
              defaultValue="github.com"
              inputMode="url"
              {...NO_AUTOCORRECT}
            />
          </Field>
        )}
        <Field label={name ? "New token" : "Token"} hint={TOKEN_HINT}>
          <input name="token" type="password" required {...NO_AUTOCORRECT} />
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
              {...NO_AUTOCORRECT}
            />
          </Field>
        </div>
        <Submit action={action}>Connect</Submit>
      </form>
      {name && <DangerButton onClick={() => setDeleting(true)}>Disconnect</DangerButton>}
    </Sheet>
  );
}

export function Forges(): VNode {
  const forges = useLoad(() => getJson<Forge[]>(FORGES_PATH), []);
  const [editing, setEditing] = useState<Partial<Forge>>();
  const close = (): void => {
    setEditing(undefined);
    forges.reload();
  };
  return (
    <Await on={forges}>
      {(loaded) => (
        <div class="group">
          {loaded.map((forge) => (
            <ItemRow title={forge.name} detail={forge.login} onClick={() => setEditing(forge)} />
          ))}
          <button type="button" class="line action" onClick={() => setEditing({})}>
            <Icon name="plus" /> Connect a forge
          </button>
          {editing && <ForgeEditor forge={editing} onClose={close} />}
        </div>
      )}
    </Await>
  );
}
