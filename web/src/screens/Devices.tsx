// The devices that are signed in, and the way to add one.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { call, get } from "../api/http";
import { session, signOut } from "../state/session";
import { when } from "../ui/format";
import { useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Await, Confirm, Sheet } from "../ui/components";

interface Device {
  id: string;
  name: string;
  paired_by: string;
  seen_at: string;
}

/** Returns the devices that this one paired, and those that they paired in turn. */
function descendants(device: Device, all: Device[]): Device[] {
  const children = all.filter((other) => other.paired_by === device.id);
  return children.flatMap((child) => [child, ...descendants(child, all)]);
}

function consequences(device: Device, all: Device[]): string {
  const own =
    "It will need a new code to come back. The preview links and webhooks that it made will stop working, and its schedules will pause.";
  const names = descendants(device, all).map(({ name }) => name);
  return names.length > 0
    ? `${own} The devices that it paired are signed out too: ${names.join(", ")}.`
    : own;
}

function Invitation({ onClose }: { onClose: () => void }): VNode {
  const pairing = useLoad(
    () => call<{ code: string; qr: string[] }>("POST", "/api/v1/pairings"),
    [],
  );
  return (
    <Sheet title="Pair another device" onClose={onClose}>
      <Await on={pairing}>
        {({ code, qr }) => (
          <>
            <svg
              class="qr"
              viewBox={`-3 -3 ${qr.length + 6} ${qr.length + 6}`}
              role="img"
              aria-label="A QR code"
            >
              <path
                d={qr
                  .flatMap((row, y) =>
                    [...row].map((dot, x) => (dot === "#" ? `M${x} ${y}h1v1h-1z` : "")),
                  )
                  .join("")}
              />
            </svg>
            <p class="code-input">{code}</p>
            <p class="note">
              Scan it, or type the code into the app. Each works once, for ten minutes.
            </p>
          </>
        )}
      </Await>
    </Sheet>
  );
}

export function Devices(): VNode {
  const devices = useLoad(() => get<Device[]>("/api/v1/devices"), []);
  const [[leaving, setLeaving], [inviting, setInviting]] = [useState<Device>(), useState(false)];
  const close = (): void => {
    setLeaving(undefined);
    setInviting(false);
    devices.reload();
  };
  return (
    <Await on={devices}>
      {(all) => (
        <div class="group">
          {all.map((device) => (
            <div class="line tall">
              <span class="two-lines">
                <span class="clip">{device.name}</span>
                <small>
                  {device.id === session.value?.device
                    ? "This device"
                    : `Last seen ${when(device.seen_at)}`}
                </small>
              </span>
              <button type="button" class="button small" onClick={() => setLeaving(device)}>
                Sign out
              </button>
            </div>
          ))}
          <button type="button" class="line action" onClick={() => setInviting(true)}>
            <Icon name="plus" />
            Pair another device
          </button>
          {inviting && <Invitation onClose={close} />}
          {leaving && (
            <Confirm
              title={`Sign out ${leaving.name}?`}
              verb="Sign out"
              work={() => signOut(leaving.id)}
              onClose={close}
            >
              {consequences(leaving, all)}
            </Confirm>
          )}
        </div>
      )}
    </Await>
  );
}
