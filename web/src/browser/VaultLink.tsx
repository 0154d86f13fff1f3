// The page that a vault link opens. It needs no pairing, since the link's token is the credential.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { getJson, request } from "../api/http";
import type { VaultItemKind, VaultRequest } from "../api/types";
import { navigate } from "../state/route";
import { session } from "../state/session";
import { ErrorMessage, Loading } from "../ui/components";
import { escapeInvisible } from "../ui/format";
import { Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { VAULT_PATH } from "./api";
import { readVaultFields, VaultFields } from "./vaultFields";

const PRIVACY_NOTES: Record<VaultItemKind, string> = {
  login: "It is kept encrypted, and typed only at this address. The agent never sees it.",
  card: "It is kept encrypted, and you are asked each time before it is used. The agent never sees it.",
  address: "It is kept encrypted, for filling in forms.",
  code: "It is typed only at this address, and is not kept. The agent never sees it.",
};

interface RequestFormProps {
  path: string;
  vaultRequest: VaultRequest;
  onDone: () => void;
}

function RequestForm({ path, vaultRequest, onDone }: RequestFormProps): VNode {
  const { kind, origin, changes, agent, reason } = vaultRequest;
  const isUpdate = typeof changes === "string";
  const action = useAction();
  const save = action.submit(async (_, form) => {
    await request("POST", path, { fields: readVaultFields(kind, form) });
    onDone();
  });
  return (
    <form class="stack" onSubmit={save}>
      <h1>Enter your {kind}</h1>
      {origin && <p class="origin wrap">{origin}</p>}
      {isUpdate && (
        <p class="wrap">This changes the one that you have ({escapeInvisible(changes)}).</p>
      )}
      {agent && (
        <p class="wrap">
          {agent} asks for it{reason ? `: “${escapeInvisible(reason)}”` : "."}
        </p>
      )}
      <VaultFields kind={kind} isUpdate={isUpdate} />
      <p class="note">{PRIVACY_NOTES[kind]}</p>
      <Submit action={action}>{kind === "code" ? "Send" : "Save"}</Submit>
    </form>
  );
}

function LinkContent({ token }: { token: string }): VNode {
  const path = `${VAULT_PATH}/links/${encodeURIComponent(token)}`;
  const { value, error } = useLoad(() => getJson<VaultRequest>(path), [path]);
  const [isDone, setDone] = useState(false);

  if (isDone) {
    return (
      <div class="stack" role="status">
        <h1>Done</h1>
        <p>Your agent can go on. You can close this page.</p>
      </div>
    );
  }
  if (value) return <RequestForm path={path} vaultRequest={value} onDone={() => setDone(true)} />;
  return error ? <ErrorMessage error={error} /> : <Loading />;
}

function returnToApp(): void {
  if (history.length > 1) history.back();
  else navigate("#/");
}

export function VaultLink({ token }: { token: string }): VNode {
  return (
    <main class="page asking">
      <LinkContent token={token} />
      {session.value && (
        <button type="button" class="button" onClick={returnToApp}>
          Back to the app
        </button>
      )}
    </main>
  );
}
