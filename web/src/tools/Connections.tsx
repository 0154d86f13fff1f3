// Connections to MCP servers and mail accounts. Their keys go to the server and never come back.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { getJson, NO_TIMEOUT, request, requestJson } from "../api/http";
import { onResume } from "../api/retry";
import type { Connection, Offer } from "../api/types";
import { Await, DangerButton, ErrorMessage } from "../ui/components";
import { Confirm, Sheet } from "../ui/dialogs";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { useAbortableEffect, useAction, useLoad } from "../ui/hooks";
import { Icon, Spinner } from "../ui/Icon";
import { ActionRow, ItemRow } from "../ui/rows";

const CONNECTIONS_PATH = "/api/v1/connections";

/** One of the server's offers, or the app's own, which asks for a URL. */
type ListedOffer = Omit<Offer, "needs"> & { needs: Offer["needs"] | "url" };

/** Listed after the server's own offers, for any server that those do not cover. */
const CUSTOM_OFFER: ListedOffer = {
  name: "",
  title: "Another MCP server",
  needs: "url",
  hint: "Any that has a URL.",
  help_url: null,
};

function connectionPath(name: string): string {
  return `${CONNECTIONS_PATH}/${encodeURIComponent(name)}`;
}

function connect(name: string): Promise<Connection> {
  return requestJson<Connection>("POST", `${connectionPath(name)}/connect`, undefined, NO_TIMEOUT);
}

interface InputProps {
  label: string;
  name: string;
  hint?: string;
  type?: "password" | "email" | "url";
  required?: boolean;
}

function Input({ label, name, hint, type, required }: InputProps): VNode {
  return (
    <Field label={label} hint={hint}>
      <input name={name} type={type as "text"} required={required} {...NO_AUTOCORRECT} />
    </Field>
  );
}

function OAuthClientFields({ required }: { required?: boolean }): VNode {
  return (
    <>
      <Input
        label="Client ID"
        name="client_id"
        required={required}
        hint={`Its redirect URL must be ${location.origin}/oauth/callback`}
      />
      <Input label="Client secret" name="client_secret" type="password" required={required} />
    </>
  );
}

function ServerFields(): VNode {
  return (
    <>
      <Input
        label="Name"
        name="name"
        required
        hint="Agents call it by this. Small letters and digits."
      />
      <Input label="URL" name="url" type="url" required />
      <Input label="Key" name="key" type="password" hint="Leave it empty to sign in there." />
    </>
  );
}

function MailFields(): VNode {
  return (
    <>
      <Input label="Address" name="address" type="email" required />
      <Input
        label="App password"
        name="key"
        type="password"
        hint="Make one in your mail account’s security settings."
      />
      <details class="more">
        <summary>Other servers, or OAuth</summary>
        <div class="stack">
          <Input
            label="IMAP server"
            name="imap"
            hint="Gmail, iCloud, Fastmail, Outlook and Yahoo are known."
          />
          <Input label="SMTP server" name="smtp" />
          <OAuthClientFields />
        </div>
      </details>
    </>
  );
}

interface NewConnectionProps {
  offer: ListedOffer;
  onAdded: (connection: Connection) => void;
  onClose: () => void;
}

function NewConnection({ offer, onAdded, onClose }: NewConnectionProps): VNode {
  const action = useAction();
  const add = action.submit(async (field) => {
    const optional = (name: string): string | undefined => field(name) || undefined;
    const name = offer.name || field("name").toLowerCase();
    const address = optional("address");
    await request("PUT", connectionPath(name), {
      offer: offer.name || undefined,
      url: optional("url"),
      key: optional("key"),
      oauth: { client_id: optional("client_id"), client_secret: optional("client_secret") },
      mail: address && { address, imap: optional("imap"), smtp: optional("smtp") },
    });

    const connection = await connect(name);
    if (connection.problem && !connection.sign_in) throw new Error(connection.problem);
    onAdded(connection);
  });

  return (
    <Sheet title={offer.title} onClose={onClose}>
      <form class="stack" onSubmit={add}>
        <p>
          {offer.hint}{" "}
          {offer.help_url && (
            <a href={offer.help_url} target="_blank" rel="noreferrer">
              Open {offer.title}
            </a>
          )}
        </p>
        {offer.needs === "key" && <Input label="Token" name="key" type="password" required />}
        {offer.needs === "client" && <OAuthClientFields required />}
        {offer.needs === "url" && <ServerFields />}
        {offer.needs === "mail" && <MailFields />}
        <Submit action={action}>Connect</Submit>
      </form>
    </Sheet>
  );
}

function disconnectWarning({ kind, name }: Connection): string {
  const sentences = [
    "Agents lose its tools at once, and its keys are deleted here.",
    "What you have allowed for it ends too.",
  ];
  if (kind === "local") {
    sentences.push(
      `Its files are kept, in a snapshot whose name starts with tool-${name}.`,
      "If there is no room for that, its sandbox is kept instead.",
    );
  }
  return sentences.join(" ");
}

interface ConnectionSheetProps {
  connection: Connection;
  onChange: (connection: Connection) => void;
  onClose: () => void;
}

function ConnectionSheet({ connection, onChange, onClose }: ConnectionSheetProps): VNode {
  const { name, target, tools, problem, sign_in: signInUrl } = connection;
  const action = useAction();
  const [isDeleting, setDeleting] = useState(false);

  if (isDeleting) {
    const disconnect = (): Promise<unknown> =>
      request("DELETE", connectionPath(name), undefined, NO_TIMEOUT);
    return (
      <Confirm
        title={`Disconnect ${name}?`}
        verb="Disconnect"
        onConfirm={disconnect}
        onClose={onClose}
      >
        {disconnectWarning(connection)}
      </Confirm>
    );
  }

  const reconnect = (): void => action.run(() => connect(name).then(onChange));
  return (
    <Sheet title={name} onClose={onClose}>
      <p class="clip">{target}</p>
      {signInUrl ? (
        <a
          class="button primary"
          href={signInUrl}
          target="_blank"
          rel="noreferrer"
          onClick={onClose}
        >
          Sign in
        </a>
      ) : (
        <>
          {!problem && (
            <p>
              It is connected, with {tools} tools. Agents ask you before they send, pay or delete.
            </p>
          )}
          <ErrorMessage error={action.error ?? problem} />
          <button type="button" class="button" onClick={reconnect}>
            {action.busy && <Spinner />}Connect again
          </button>
        </>
      )}
      <DangerButton onClick={() => setDeleting(true)}>Disconnect</DangerButton>
    </Sheet>
  );
}

/** Loads the user's connections, and the offers that they have not taken up. */
async function loadConnections(): Promise<{ connections: Connection[]; offers: ListedOffer[] }> {
  const [connections, allOffers] = await Promise.all([
    getJson<Connection[]>(CONNECTIONS_PATH),
    getJson<Offer[]>("/api/v1/offers"),
  ]);
  const unused = allOffers.filter((offer) => !connections.some(({ name }) => name === offer.name));
  return { connections, offers: [...unused, CUSTOM_OFFER] };
}

export function Connections(): VNode {
  const loaded = useLoad(loadConnections, []);
  const [adding, setAdding] = useState<ListedOffer>();
  const [selected, setSelected] = useState<Connection>();
  // A sign-in ends in another tab, so the list is reloaded when the user comes back.
  useAbortableEffect((stop) => onResume(loaded.reload, stop), []);

  const close = (): void => {
    setAdding(undefined);
    setSelected(undefined);
    loaded.reload();
  };

  return (
    <Await on={loaded}>
      {({ connections, offers }) => (
        <div class="group">
          {connections.map((connection) => (
            <ItemRow
              title={connection.name}
              detail={connection.problem ?? `${connection.tools} tools · ${connection.target}`}
              icon={connection.problem ? "alert" : "next"}
              onClick={() => setSelected(connection)}
            />
          ))}
          {offers.map((offer) => (
            <ActionRow icon="plus" onClick={() => setAdding(offer)}>
              {offer.title}
            </ActionRow>
          ))}
          <a class="line" href="#/calls">
            <span>What agents have called</span>
            <Icon name="next" />
          </a>
          {adding && !selected && (
            <NewConnection offer={adding} onAdded={setSelected} onClose={close} />
          )}
          {selected && (
            <ConnectionSheet connection={selected} onChange={setSelected} onClose={close} />
          )}
        </div>
      )}
    </Await>
  );
}
