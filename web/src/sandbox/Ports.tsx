// Preview links to web servers in a sandbox. Each opens on an origin of its own.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { getJson, request, requestJson, sandboxPath } from "../api/http";
import type { Chat, Preview, PreviewLink } from "../api/types";
import { Await, EmptyState } from "../ui/components";
import { formatDateAndTime } from "../ui/format";
import { Field, Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";

/** The state of a listening socket in /proc/net/tcp. */
const TCP_LISTEN = "0A";

/** Whether a socket is the guest's init's. Those are root's, at ports that the kernel chose. */
function belongsToInit(localAddress: string, uid: string): boolean {
  return uid === "0" && /^(0100007F|00000000):[89A-E]/.test(localAddress);
}

async function readSocketTable(sandbox: string, name: string): Promise<string> {
  const url = `${sandboxPath(sandbox)}/file?path=/proc/1/net/${name}`;
  const response = await request("GET", url).catch(() => undefined);
  return response ? response.text() : "";
}

async function listeningPorts(sandbox: string): Promise<number[]> {
  const tables = await Promise.all(["tcp", "tcp6"].map((name) => readSocketTable(sandbox, name)));
  const ports = new Set<number>();
  for (const row of tables.join("").split("\n")) {
    const columns = row.trim().split(/\s+/);
    const localAddress = columns[1] ?? "";
    const state = columns[3];
    const uid = columns[7] ?? "";
    if (state !== TCP_LISTEN || belongsToInit(localAddress, uid)) continue;

    const hexPort = localAddress.split(":")[1] ?? "";
    ports.add(parseInt(hexPort, 16));
  }
  return [...ports].sort((a, b) => a - b);
}

interface PortRowProps {
  port: number;
  preview?: Preview;
  onMakeLink: () => void;
}

function PortRow({ port, preview, onMakeLink }: PortRowProps): VNode {
  return (
    <li class="line">
      <Icon name="globe" />
      <span class="clip">Port {port}</span>
      {preview ? (
        <a
          class="button small primary"
          href={preview.url}
          target="_blank"
          rel="noopener noreferrer"
        >
          Open
        </a>
      ) : (
        <button type="button" class="button small" onClick={onMakeLink}>
          Make a link
        </button>
      )}
    </li>
  );
}

interface IssuedLinksProps {
  links: PreviewLink[];
  onWithdraw: (link: PreviewLink) => void;
}

/** Lists the links that still work. The server gives a link's URL only once, when it is made. */
function IssuedLinks({ links, onWithdraw }: IssuedLinksProps): VNode | null {
  if (links.length === 0) return null;
  return (
    <div class="group">
      {links.map((link) => (
        <div key={link.id} class="line tall">
          <span class="two-lines">
            <span class="clip">Link to port {link.port}</span>
            <small>Works until {formatDateAndTime(link.expiresAt)}</small>
          </span>
          <button type="button" class="button small" onClick={() => onWithdraw(link)}>
            Withdraw
          </button>
        </div>
      ))}
    </div>
  );
}

export function Ports({ chat: { sandbox, sandbox_state: state } }: { chat: Chat }): VNode {
  const isAwake = state === "awake";
  const previewsPath = `${sandboxPath(sandbox)}/previews`;
  const listening = useLoad(async () => (isAwake ? listeningPorts(sandbox) : []), [state]);
  const issued = useLoad(() => getJson<PreviewLink[]>(previewsPath), [sandbox]);
  const action = useAction();
  // The links that were made on this screen, by port.
  const [previews, setPreviews] = useState<Record<number, Preview>>({});

  const makeLink = async (port: number): Promise<void> => {
    const preview = await requestJson<Preview>("POST", previewsPath, { port });
    setPreviews((old) => ({ ...old, [port]: preview }));
    issued.reload();
  };
  const withdraw = async ({ id }: PreviewLink): Promise<void> => {
    await request("DELETE", `${previewsPath}/links/${encodeURIComponent(id)}`);
    setPreviews((old) => {
      const kept = Object.entries(old).filter(([, preview]) => preview.id !== id);
      return Object.fromEntries(kept);
    });
    issued.reload();
  };

  const renderPorts = (found: number[]): VNode => {
    const linked = Object.keys(previews).map(Number);
    const ports = [...new Set([...found, ...linked])];
    if (ports.length === 0) {
      return (
        <EmptyState icon="globe" title={isAwake ? "Nothing is listening" : "It is not awake"}>
          <p>Servers that run in the box show here while it is awake.</p>
        </EmptyState>
      );
    }
    return (
      <ul class="group">
        {ports.map((port) => (
          <PortRow
            port={port}
            preview={previews[port]}
            onMakeLink={() => action.run(() => makeLink(port))}
          />
        ))}
      </ul>
    );
  };

  return (
    <>
      <Await on={listening}>{renderPorts}</Await>
      <Await on={issued}>
        {(links) => (
          <IssuedLinks links={links} onWithdraw={(link) => action.run(() => withdraw(link))} />
        )}
      </Await>
      <form class="stack" onSubmit={action.submit((field) => makeLink(Number(field("port"))))}>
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
