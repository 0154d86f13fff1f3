// Lists and edits secrets. A value can be replaced, but is never shown.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { request } from "../api/http";
import { createSecret, listSecrets, saveSecret } from "../api/secrets";
import type { Secret } from "../api/types";
import { Await, DangerButton } from "../ui/components";
import { Confirm, Sheet } from "../ui/dialogs";
import { splitList } from "../ui/format";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { ActionRow, ItemRow } from "../ui/rows";

interface SecretEditorProps {
  /** A secret with no name is a new one. */
  secret: Partial<Secret>;
  onClose: () => void;
}

function SecretEditor({ secret, onClose }: SecretEditorProps): VNode {
  const { name } = secret;
  const action = useAction();
  const [isDeleting, setDeleting] = useState(false);

  if (name && isDeleting) {
    return (
      <Confirm
        title={`Delete ${name}?`}
        verb="Delete"
        onConfirm={() => request("DELETE", `/secrets/${name}`)}
        onClose={onClose}
      >
        Agents that use it lose it at once.
      </Confirm>
    );
  }

  const save = action.submit(async (field) => {
    const value = field("value");
    const hosts = splitList(field("hosts"));
    if (name) await saveSecret(name, value, hosts);
    else await createSecret(field("name"), value, hosts);
    onClose();
  });
  return (
    <Sheet title={name ?? "New secret"} onClose={onClose}>
      <form class="stack" onSubmit={save}>
        {!name && (
          <Field label="Name" hint="A variable of this name holds its placeholder.">
            <input name="name" required placeholder="GITHUB_TOKEN" {...NO_AUTOCORRECT} />
          </Field>
        )}
        <Field label={name ? "New value" : "Value"}>
          <input name="value" type="password" required {...NO_AUTOCORRECT} />
        </Field>
        <Field label="Hosts" hint="Only these are ever sent it.">
          <input
            name="hosts"
            required
            defaultValue={secret.hosts?.join(", ")}
            placeholder="github.com, api.github.com"
            {...NO_AUTOCORRECT}
          />
        </Field>
        <Submit action={action}>Save</Submit>
      </form>
      {name && <DangerButton onClick={() => setDeleting(true)}>Delete secret</DangerButton>}
    </Sheet>
  );
}

export function Secrets(): VNode {
  const secrets = useLoad(listSecrets, []);
  const [editing, setEditing] = useState<Partial<Secret>>();
  const close = (): void => {
    setEditing(undefined);
    secrets.reload();
  };
  return (
    <Await on={secrets}>
      {(loaded) => (
        <div class="group">
          {loaded.map((secret) => (
            <ItemRow
              title={secret.name}
              detail={secret.hosts.join(", ")}
              onClick={() => setEditing(secret)}
            />
          ))}
          <ActionRow icon="plus" onClick={() => setEditing({})}>
            New secret
          </ActionRow>
          {editing && <SecretEditor secret={editing} onClose={close} />}
        </div>
      )}
    </Await>
  );
}
