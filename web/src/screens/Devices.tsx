// The devices that are signed in, and the way to add one.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { getJson, requestJson } from "../api/http";
import type { Device, Pairing } from "../api/types";
import { session, signOut } from "../state/session";
import { Await } from "../ui/components";
import { Confirm, Sheet } from "../ui/dialogs";
import { formatTime } from "../ui/format";
import { useLoad } from "../ui/hooks";
import { ActionRow } from "../ui/rows";

/** The blank border around a QR code, in modules. */
const QR_MARGIN = 3;

/** Returns the devices that this one paired, and those that they paired in turn. */
function descendants(device: Device, all: Device[]): Device[] {
  const children = all.filter((other) => other.paired_by === device.id);
  return children.flatMap((child) => [child, ...descendants(child, all)]);
}

function signOutWarning(device: Device, all: Device[]): string {
  const sentences = [
    "It will need a new code to come back.",
    "The preview links and webhooks that it made will stop working, and its schedules will pause.",
  ];
  const names = descendants(device, all).map(({ name }) => name);
  if (names.length > 0) {
    sentences.push(`The devices that it paired are signed out too: ${names.join(", ")}.`);
  }
  return sentences.join(" ");
}

/** Draws a QR code from rows of text, in which `#` is a dark module. */
function QrCode({ rows }: { rows: string[] }): VNode {
  let squares = "";
  for (const [y, row] of rows.entries()) {
    for (const [x, module] of [...row].entries()) {
      if (module === "#") squares += `M${x} ${y}h1v1h-1z`;
    }
  }
  const size = rows.length + 2 * QR_MARGIN;
  const viewBox = `${-QR_MARGIN} ${-QR_MARGIN} ${size} ${size}`;
  return (
    <svg class="qr" viewBox={viewBox} role="img" aria-label="A QR code">
      <path d={squares} />
    </svg>
  );
}

function PairingSheet({ onClose }: { onClose: () => void }): VNode {
  const pairing = useLoad(() => requestJson<Pairing>("POST", "/api/v1/pairings"), []);
  return (
    <Sheet title="Pair another device" onClose={onClose}>
      <Await on={pairing}>
        {({ code, qr }) => (
          <>
            <QrCode rows={qr} />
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

function DeviceRow({ device, onSignOut }: { device: Device; onSignOut: () => void }): VNode {
  const isThisDevice = device.id === session.value?.device;
  return (
    <div class="line tall">
      <span class="two-lines">
        <span class="clip">{device.name}</span>
        <small>{isThisDevice ? "This device" : `Last seen ${formatTime(device.seen_at)}`}</small>
      </span>
      <button type="button" class="button small" onClick={onSignOut}>
        Sign out
      </button>
    </div>
  );
}

export function Devices(): VNode {
  const devices = useLoad(() => getJson<Device[]>("/api/v1/devices"), []);
  const [signingOut, setSigningOut] = useState<Device>();
  const [isPairing, setPairing] = useState(false);
  const close = (): void => {
    setSigningOut(undefined);
    setPairing(false);
    devices.reload();
  };
  return (
    <Await on={devices}>
      {(loaded) => (
        <div class="group">
          {loaded.map((device) => (
            <DeviceRow device={device} onSignOut={() => setSigningOut(device)} />
          ))}
          <ActionRow icon="plus" onClick={() => setPairing(true)}>
            Pair another device
          </ActionRow>
          {isPairing && <PairingSheet onClose={close} />}
          {signingOut && (
            <Confirm
              title={`Sign out ${signingOut.name}?`}
              verb="Sign out"
              onConfirm={() => signOut(signingOut.id)}
              onClose={close}
            >
              {signOutWarning(signingOut, loaded)}
            </Confirm>
          )}
        </div>
      )}
    </Await>
  );
}
