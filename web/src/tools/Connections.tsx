// MCP servers and mail accounts. Their keys go in and never come out.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { UNHURRIED, call, get, request } from "../api/http";
import { onReturn } from "../api/stream";
import type { Connection, Offer } from "../api/types";
import { useAction, useLoad, useUntilGone } from "../ui/hooks";
import { Icon, Spinner } from "../ui/Icon";
import { Await, Confirm, Field, Problem, Sheet, Submit, VERBATIM } from "../ui/components";

const PATH = "/api/v1/connections";
const OTHER: Offer = {
  name: "",
  title: "Another MCP server",
  needs: "url",
  hint: "Any that has a URL.",
  help_url: null,
};

function connect(name: string): Promise<Connection> {
  return call<Connection>(
    "POST",
    `${PATH}/${encodeURIComponent(name)}/connect`,
    undefined,
    UNHURRIED,
  );
}

function Input({
  label,
  name,
  hint,
  type,
  required,
}: {
  label: string;
  name: string;
  hint?: string;
  type?: "password" | "email" | "url";
  required?: boolean;
}): VNode {
  return (
    <Field label={label} hint={hint}>
      <input name={name} type={type as "text"} required={required} {...VERBATIM} />
    </Field>
  );
}

function Client({ required }: { required?: boolean }): VNode {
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

function Fields({ needs }: Offer): VNode {
  return (
    <>
      {needs === "key" && <Input label="Token" name="key" type="password" required />}
      {needs === "client" && <Client required />}
      {needs === "url" && (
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
      )}
      {needs === "mail" && (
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
              <Client />
            </div>
          </details>
        </>
      )}
    </>
  );
}

function Adder({
  offer,
  onAdded,
  onClose,
}: {
  offer: Offer;
  onAdded: (added: Connection) => void;
  onClose: () => void;
}): VNode {
  const action = useAction();
  const add = action.submit(async (field) => {
    const given = (name: string): string | undefined => field(name) || undefined;
    const name = offer.name || field("name").toLowerCase();
    await request("PUT", `${PATH}/${encodeURIComponent(name)}`, {
      offer: offer.name || undefined,
      url: given("url"),
      key: given("key"),
      oauth: { client_id: given("client_id"), client_secret: given("client_secret") },
      mail: given("address") && {
        address: field("address"),
        imap: given("imap"),
        smtp: given("smtp"),
      },
    });
    const added = await connect(name);
    if (added.problem && !added.sign_in) throw new Error(added.problem);
    onAdded(added);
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
        <Fields {...offer} />
        <Submit action={action}>Connect</Submit>
      </form>
    </Sheet>
  );
}

function Details({
  shown,
  onChange,
  onClose,
}: {
  shown: Connection;
  onChange: (now: Connection) => void;
  onClose: () => void;
}): VNode {
  const [action, [deleting, setDeleting]] = [useAction(), useState(false)];
  if (deleting) {
    const work = (): Promise<unknown> =>
      request("DELETE", `${PATH}/${shown.name}`, undefined, UNHURRIED);
    const consequences = [
      "Agents lose its tools at once, and its keys are deleted here. What you have allowed for it ends too.",
    ];
    if (shown.kind === "local") {
      consequences.push(
        `Its files are kept, in a snapshot whose name starts with tool-${shown.name}.`,
        "If there is no room for that, its sandbox is kept instead.",
      );
    }
    return (
      <Confirm title={`Disconnect ${shown.name}?`} verb="Disconnect" work={work} onClose={onClose}>
        {consequences.join(" ")}
      </Confirm>
    );
  }
  return (
    <Sheet title={shown.name} onClose={onClose}>
      <p class="clip">{shown.target}</p>
      {shown.sign_in ? (
        <a
          class="button primary"
          href={shown.sign_in}
          target="_blank"
          rel="noreferrer"
          onClick={onClose}
        >
          Sign in
        </a>
      ) : (
        <>
          {!shown.problem && (
            <p>
              It is connected, with {shown.tools} tools. Agents ask you before they send, pay or
              delete.
            </p>
          )}
          <Problem error={action.error ?? shown.problem ?? undefined} />
          <button
            type="button"
            class="button"
            onClick={() => action.run(() => connect(shown.name).then(onChange))}
          >
            {action.busy && <Spinner />}
            Connect again
          </button>
        </>
      )}
      <button type="button" class="button danger-text" onClick={() => setDeleting(true)}>
        Disconnect
      </button>
    </Sheet>
  );
}

export function Connections(): VNode {
  const known = useLoad(
    () => Promise.all([get<Connection[]>(PATH), get<Offer[]>("/api/v1/offers")]),
    [],
  );
  const [[adding, add], [shown, show]] = [useState<Offer>(), useState<Connection>()];
  // A sign-in ends in another tab.
  useUntilGone((gone) => onReturn(known.reload, gone), []);
  const close = (): void => {
    add(undefined);
    show(undefined);
    known.reload();
  };
  return (
    <Await on={known}>
      {([all, offers]) => (
        <div class="group">
          {all.map((one) => (
            <button type="button" class="line tall" onClick={() => show(one)}>
              <span class="two-lines">
                <span class="clip">{one.name}</span>
                <small class="clip">{one.problem ?? `${one.tools} tools · ${one.target}`}</small>
              </span>
              <Icon name={one.problem ? "alert" : "next"} />
            </button>
          ))}
          {[...offers.filter((offer) => !all.some(({ name }) => name === offer.name)), OTHER].map(
            (offer) => (
              <button type="button" class="line action" onClick={() => add(offer)}>
                <Icon name="plus" />
                {offer.title}
              </button>
            ),
          )}
          <a class="line" href="#/calls">
            <span>What agents have called</span>
            <Icon name="next" />
          </a>
          {adding && !shown && <Adder offer={adding} onAdded={show} onClose={close} />}
          {shown && <Details shown={shown} onChange={show} onClose={close} />}
        </div>
      )}
    </Await>
  );
}
