// The socket to a lease. It is closed while the app is hidden, and opened again after any cut.

import { get } from "../api/http";
import { backOff, onReturn } from "../api/stream";
import { type Gesture, LEASES, type Lease, type Scene } from "./api";

const SILENCE_MS = 40_000;

export interface News {
  picture?: Blob;
  scene?: Scene;
  problem?: string;
  ended?: string;
  isConnected?: boolean;
}

export class Watch {
  private socket?: WebSocket;

  constructor(
    private readonly lease: string,
    private readonly tell: (news: News) => void,
  ) {}

  async run(stop: AbortSignal): Promise<void> {
    for (let failures = 0; !stop.aborted; failures++) {
      if (document.hidden) await new Promise<void>((back) => onReturn(back, stop));
      const heard = await this.connect(stop);
      if (heard?.ended || stop.aborted) return;
      this.tell({ isConnected: false });
      // A socket does not say why it was refused.
      const all = await get<Lease[]>(LEASES).catch(() => undefined);
      if (all?.every(({ lease_id }) => lease_id !== this.lease))
        return this.tell({ ended: "its lease is over" });
      await backOff((failures = heard ? 0 : failures));
    }
  }

  /** One that is made with no connection is dropped, rather than sent to a page that has changed. */
  send(gesture: Gesture): void {
    if (this.socket?.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify(gesture));
  }

  /** Resolves when the socket is lost, with the last that it said. */
  private connect(stop: AbortSignal): Promise<News | undefined> {
    const url = `${location.origin.replace("http", "ws")}${LEASES}/${encodeURIComponent(this.lease)}/live`;
    const [socket, done] = [(this.socket = new WebSocket(url)), new AbortController()];
    let [watchdog, last]: [ReturnType<typeof setTimeout>?, News?] = [];
    return new Promise<News | undefined>((resolve) => {
      const [lose, options] = [(): void => resolve(last), { signal: done.signal }];
      stop.addEventListener("abort", lose, options);
      socket.addEventListener("close", lose, options);
      document.addEventListener("visibilitychange", lose, options);
      const take = ({ data }: MessageEvent<string | Blob>): void => {
        clearTimeout(watchdog);
        watchdog = setTimeout(lose, SILENCE_MS);
        last =
          typeof data === "string"
            ? (JSON.parse(data) as News)
            : { picture: new Blob([data], { type: "image/jpeg" }) };
        this.tell({ ...last, isConnected: true });
      };
      socket.addEventListener("message", take, options);
    }).finally(() => {
      clearTimeout(watchdog);
      done.abort();
      socket.close();
    });
  }
}
