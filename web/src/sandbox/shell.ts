// The socket to a sandbox's shell. It goes on from where it was after any cut, and is closed while the app is hidden,
// so that the sandbox can sleep.

import { boxPath } from "../api/http";
import { backOff, onReturn } from "../api/stream";

const SILENCE_MS = 40_000;
const MAX_INPUT = 64 * 1024;

interface Screen {
  size: () => { cols: number; rows: number };
  write: (bytes: Uint8Array) => void;
  /** The bytes that follow do not go on from the earlier ones. */
  reset: () => void;
  connected: (is: boolean) => void;
  ended: (why: string) => void;
}

export class Shell {
  private socket?: WebSocket;
  private place = { process: "", offset: 0 };

  constructor(
    private readonly sandbox: string,
    private readonly screen: Screen,
  ) {}

  async run(stop: AbortSignal): Promise<void> {
    for (let failures = 0; !stop.aborted; failures++) {
      if (document.hidden) await new Promise<void>((back) => onReturn(back, stop));
      const before = this.place.offset;
      const ended = await this.connect(stop);
      if (ended) return this.screen.ended(ended);
      this.screen.connected(false);
      await backOff((failures = this.place.offset === before ? failures : 0));
    }
  }

  /** Keys that are pressed with no connection are dropped, rather than run later. */
  type(bytes: Uint8Array): void {
    for (let at = 0; at < bytes.length; at += MAX_INPUT)
      this.send(bytes.subarray(at, at + MAX_INPUT));
  }

  resize(): void {
    this.send(JSON.stringify(this.screen.size()));
  }

  private send(message: string | Uint8Array): void {
    if (this.socket?.readyState === WebSocket.OPEN) this.socket.send(message);
  }

  /** Resolves when the socket is lost, with why the shell has ended if it has. */
  private connect(stop: AbortSignal): Promise<string | undefined> {
    const query = `process=${encodeURIComponent(this.place.process)}&offset=${this.place.offset}`;
    const socket = (this.socket = new WebSocket(
      `${location.origin.replace("http", "ws")}${boxPath(this.sandbox)}/terminal?${query}`,
    ));
    socket.binaryType = "arraybuffer";
    const done = new AbortController();
    let watchdog: ReturnType<typeof setTimeout> | undefined;
    return new Promise<string | undefined>((resolve) => {
      const [lose, options] = [(): void => resolve(undefined), { signal: done.signal }];
      stop.addEventListener("abort", lose, options);
      socket.addEventListener("close", lose, options);
      document.addEventListener("visibilitychange", lose, options);
      const take = ({ data }: MessageEvent<string | ArrayBuffer>): void => {
        clearTimeout(watchdog);
        watchdog = setTimeout(lose, SILENCE_MS);
        if (typeof data !== "string") {
          this.place.offset += data.byteLength;
          return this.screen.write(new Uint8Array(data));
        }
        const {
          process,
          offset = 0,
          ended,
        } = JSON.parse(data) as { process?: string; offset?: number; ended?: string };
        if (ended) resolve(ended);
        if (!process) return;
        if (process !== this.place.process || offset !== this.place.offset) this.screen.reset();
        this.place = { process, offset };
        this.screen.connected(true);
        this.resize();
      };
      socket.addEventListener("message", take, options);
    }).finally(() => {
      clearTimeout(watchdog);
      done.abort();
      socket.close();
    });
  }
}
