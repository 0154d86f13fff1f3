// Links to web servers in a sandbox. Each opens on an origin of its own.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { boxPath, call, get, request } from "../api/http";
import type { Chat } from "../api/types";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Empty, Field, Submit } from "../ui/components";

const LISTENING = "0A";

/** A link that still works. The server shows its address only once, when it is made. */
interface Link {
  id: string;
  port: number;
  expiresAt: string;
}

interface NewLink {
  /** A sandbox whose ports are public needs no token, so its links have no id. */
  id: string | null;
  url: string;
}

function IssuedLink({ link, onWithdraw }: { link: Link; onWithdraw: () => void }): VNode {
  const expiry = new Date(link.expiresAt).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "short",
  });
  return (
    <div class="line tall">
      <span class="two-lines">
        <span class="clip">Link to port {link.port}</span>
        <small>Works until {expiry}</small>
      </span>
      <button type="button" class="button small" onClick={onWithdraw}>
        Withdraw
      </button>
    </div>
  );
}

/** Init has sockets too: root's, at ports that the kernel chose. */
function isInits(local: string, uid: string): boolean {
  return uid === "0" && /^(0100007F|00000000):[89A-E]/.test(local);
}

async function listening(sandbox: string): Promise<number[]> {
  const table = (name: string): Promise<string> =>
    request("GET", `${boxPath(sandbox)}/file?path=/proc/1/net/${name}`).then(
      (response) => response.text(),
      () => "",
    );
  const rows = (await Promise.all(["tcp", "tcp6"].map(table)))
    .join("")
    .split("\n")
    .map((row) => row.trim().split(/\s+/));
  const open = rows.filter(
    ([, local = "", , state, , , , uid = ""]) => state === LISTENING && !isInits(local, uid),
  );
  return [...new Set(open.map(([, local]) => parseInt(local?.split(":")[1] ?? "", 16)))].sort(
    (a, b) => a - b,
  );
}

export function Ports({ chat: { sandbox, sandbox_state: state } }: { chat: Chat }): VNode {
  const found = useLoad(async () => (state === "awake" ? listening(sandbox) : []), [state]);
  const previews = `${boxPath(sandbox)}/previews`;
  const issued = useLoad(() => get<Link[]>(previews), [sandbox]);
  const action = useAction();
  const [links, setLinks] = useState<Record<number, NewLink>>({});
  const link = async (port: number): Promise<void> => {
    const made = await call<NewLink>("POST", previews, { port });
    setLinks((old) => ({ ...old, [port]: made }));
    issued.reload();
  };
  const withdraw = async ({ id }: Link): Promise<void> => {
    await request("DELETE", `${previews}/links/${encodeURIComponent(id)}`);
    setLinks((old) => Object.fromEntries(Object.entries(old).filter(([, made]) => made.id !== id)));
    issued.reload();
  };
  const row = (port: number): VNode => (
    <li class="line">
      <Icon name="globe" />
      <span class="clip">Port {port}</span>
      {links[port] ? (
        <a
          class="button small primary"
          href={links[port].url}
          target="_blank"
          rel="noopener noreferrer"
        >
          Open
        </a>
      ) : (
        <button type="button" class="button small" onClick={() => action.run(() => link(port))}>
          Make a link
        </button>
      )}
    </li>
  );
  return (
    <>
      <Await on={found}>
        {(ports) => {
          const all = [...new Set([...ports, ...Object.keys(links).map(Number)])];
          if (all.length > 0) return <ul class="group">{all.map(row)}</ul>;
          return (
            <Empty
              icon="globe"
              title={state === "awake" ? "Nothing is listening" : "It is not awake"}
            >
              <p>Servers that run in the box show here while it is awake.</p>
            </Empty>
          );
        }}
      </Await>
      <Await on={issued}>
        {(all) => (
          <>
            {all.length > 0 && (
              <div class="group">
                {all.map((one) => (
                  <IssuedLink
                    key={one.id}
                    link={one}
                    onWithdraw={() => action.run(() => withdraw(one))}
                  />
                ))}
              </div>
            )}
          </>
        )}
      </Await>
      <form class="stack" onSubmit={action.submit((field) => link(Number(field("port"))))}>
        <Field
          label="Another port"
          hint="A link works for anyone who has it, for a day or until you withdraw it, and wakes the box."
        >
          <input
            name="port"
            type="number"
            inputMode="numeric"
            min={1}
            max={65535}
            required
            placeholder="3000"
          />
        </Field>
        <Submit action={action}>Make a link</Submit>
      </form>
    </>
  );
}
