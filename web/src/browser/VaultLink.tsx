// Where a vault link leads. It needs no pairing: the link is its own proof.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { get, request } from "../api/http";
import { session } from "../state/session";
import { revealed } from "../ui/format";
import { useAction, useLoad } from "../ui/hooks";
import { Problem, Submit, Waiting } from "../ui/components";
import type { Kind } from "./api";
import { Fields, entered } from "./vaultFields";

interface Asked {
  kind: Kind;
  origin: string | null;
  changes: string | null;
  agent: string | null;
  reason: string | null;
}

const PROMISES: Record<Kind, string> = {
  login: "It is kept encrypted, and typed only at this address. The agent never sees it.",
  card: "It is kept encrypted, and you are asked each time before it is used. The agent never sees it.",
  address: "It is kept encrypted, for filling in forms.",
  code: "It is typed only at this address, and is not kept. The agent never sees it.",
};

function Form({ path, asked, onDone }: { path: string; asked: Asked; onDone: () => void }): VNode {
  const [action, { kind, origin, changes, agent, reason }] = [useAction(), asked];
  const save = action.submit((_, form) =>
    request("POST", path, { fields: entered(kind, form) }).then(onDone),
  );
  return (
    <form class="stack" onSubmit={save}>
      <h1>Enter your {kind}</h1>
      {origin && <p class="origin wrap">{origin}</p>}
      {changes !== null && (
        <p class="wrap">This changes the one that you have ({revealed(changes)}).</p>
      )}
      {agent && (
        <p class="wrap">
          {agent} asks for it{reason ? `: “${revealed(reason)}”` : "."}
        </p>
      )}
      <Fields kind={kind} isChange={changes !== null} />
      <p class="note">{PROMISES[kind]}</p>
      <Submit action={action}>{kind === "code" ? "Send" : "Save"}</Submit>
    </form>
  );
}

export function VaultLink({ token }: { token: string }): VNode {
  const path = `/api/v1/vault/links/${encodeURIComponent(token)}`;
  const [asked, [isDone, setDone]] = [useLoad(() => get<Asked>(path), [path]), useState(false)];
  return (
    <main class="page asking">
      {isDone ? (
        <div class="stack" role="status">
          <h1>Done</h1>
          <p>Your agent can go on. You can close this page.</p>
        </div>
      ) : asked.value ? (
        <Form path={path} asked={asked.value} onDone={() => setDone(true)} />
      ) : asked.error ? (
        <Problem error={asked.error} />
      ) : (
        <Waiting />
      )}
      {session.value && (
        <button
          type="button"
          class="button"
          onClick={() => (history.length > 1 ? history.back() : (location.hash = "#/"))}
        >
          Back to the app
        </button>
      )}
    </main>
  );
}
