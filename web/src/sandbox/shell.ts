// The socket to a sandbox's shell. It resumes where it was after any loss of the network, and is
// closed while the app is hidden, so that the sandbox can sleep.

import { sandboxPath } from "../api/http";
import { backOff, untilResumed } from "../api/retry";
import { receiveUntilClosed, socketUrl } from "../api/socket";
import type { TerminalStatus } from "../api/types";

const MAX_MESSAGE_BYTES = 64 * 1024;

/** The terminal that shows a shell. */
interface Display {
  size: () => { cols: number; rows: number };
  write: (bytes: Uint8Array) => void;
  /** Clears the terminal, because the bytes that follow do not continue the earlier ones. */
  reset: () => void;
  onConnectionChange: (isConnected: boolean) => void;
  onEnd: (reason: string) => void;
}

export class Shell {
  private socket?: WebSocket;
  /** The shell's process, and how much of its output has been shown. */
  private position = { process: "", offset: 0 };

  constructor(
    private readonly sandbox: string,
    private readonly display: Display,
  ) {}

  /** Stays connected until the shell ends or `stop` is aborted. */
  async run(stop: AbortSignal): Promise<void> {
    for (let failures = 0; !stop.aborted; failures++) {
      if (document.hidden) await untilResumed(stop);

      const offsetBefore = this.position.offset;
      const endReason = await this.connect(stop);
      if (endReason) {
        this.display.onEnd(endReason);
        return;
      }

      this.display.onConnectionChange(false);
      if (this.position.offset !== offsetBefore) failures = 0;
      await backOff(failures);
    }
  }

  /** Sends typed bytes. With no connection they are dropped, rather than run later. */
  sendInput(bytes: Uint8Array): void {
    for (let start = 0; start < bytes.length; start += MAX_MESSAGE_BYTES) {
      this.send(bytes.subarray(start, start + MAX_MESSAGE_BYTES));
    }
  }

  sendSize(): void {
    this.send(JSON.stringify(this.display.size()));
  }

  private send(message: string | Uint8Array): void {
    if (this.socket?.readyState === WebSocket.OPEN) this.socket.send(message);
  }

  /** Resolves when the socket is closed, with the reason why the shell has ended if it has. */
  private async connect(stop: AbortSignal): Promise<string | undefined> {
    const { process, offset } = this.position;
    const query = `process=${encodeURIComponent(process)}&offset=${offset}`;
    this.socket = new WebSocket(socketUrl(`${sandboxPath(this.sandbox)}/terminal?${query}`));
    this.socket.binaryType = "arraybuffer";

    let endReason: string | undefined;
    await receiveUntilClosed<string | ArrayBuffer>(this.socket, stop, (data, close) => {
      if (typeof data !== "string") {
        this.showOutput(data);
        return;
      }
      const status = JSON.parse(data) as TerminalStatus;
      if (status.process) this.attach(status.process, status.offset ?? 0);
      if (status.ended) {
        endReason = status.ended;
        close();
      }
    });
    return endReason;
  }

  private showOutput(output: ArrayBuffer): void {
    this.position.offset += output.byteLength;
    this.display.write(new Uint8Array(output));
  }

  private attach(process: string, offset: number): void {
    const isContinuation = process === this.position.process && offset === this.position.offset;
    if (!isContinuation) this.display.reset();
    this.position = { process, offset };
    this.display.onConnectionChange(true);
    this.sendSize();
  }
}
