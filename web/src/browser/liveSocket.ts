// The socket to a leased browser. It is closed while the app is hidden, and reopened when lost.

import { getJson } from "../api/http";
import { backOff, untilResumed } from "../api/retry";
import { receiveUntilClosed, socketUrl } from "../api/socket";
import type { Gesture, Lease, Scene } from "../api/types";
import { LEASES_PATH } from "./api";

/** What is known of a leased browser. An update has only the fields that have changed. */
export interface LiveState {
  picture?: Blob;
  scene?: Scene;
  problem?: string;
  /** Why the browser has closed, if it has. */
  ended?: string;
  isConnected?: boolean;
}

function parseUpdate(data: string | Blob): LiveState {
  if (typeof data === "string") return JSON.parse(data) as LiveState;
  return { picture: new Blob([data], { type: "image/jpeg" }) };
}

export class LiveSocket {
  private socket?: WebSocket;

  constructor(
    private readonly leaseId: string,
    private readonly onUpdate: (update: LiveState) => void,
  ) {}

  /** Stays connected until the lease ends or `stop` is aborted. */
  async run(stop: AbortSignal): Promise<void> {
    for (let failures = 0; !stop.aborted; failures++) {
      if (document.hidden) await untilResumed(stop);

      const lastUpdate = await this.connect(stop);
      if (lastUpdate?.ended || stop.aborted) return;

      this.onUpdate({ isConnected: false });
      if (await this.isLeaseOver()) {
        this.onUpdate({ ended: "its lease is over" });
        return;
      }
      if (lastUpdate) failures = 0;
      await backOff(failures);
    }
  }

  /** Sends a gesture. With no connection it is dropped, since the page may change meanwhile. */
  send(gesture: Gesture): void {
    if (this.socket?.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify(gesture));
  }

  /** Asks whether the lease has ended, since a socket does not say why it was refused. */
  private async isLeaseOver(): Promise<boolean> {
    const leases = await getJson<Lease[]>(LEASES_PATH).catch(() => undefined);
    if (!leases) return false;
    return !leases.some((lease) => lease.lease_id === this.leaseId);
  }

  /** Resolves when the socket is closed, with the last update that came over it. */
  private async connect(stop: AbortSignal): Promise<LiveState | undefined> {
    const path = `${LEASES_PATH}/${encodeURIComponent(this.leaseId)}/live`;
    this.socket = new WebSocket(socketUrl(path));

    let lastUpdate: LiveState | undefined;
    await receiveUntilClosed<string | Blob>(this.socket, stop, (data) => {
      lastUpdate = parseUpdate(data);
      this.onUpdate({ ...lastUpdate, isConnected: true });
    });
    return lastUpdate;
  }
}
