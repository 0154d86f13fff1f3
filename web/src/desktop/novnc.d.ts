// The part of noVNC that is used here. The package has no types.

declare module "@novnc/novnc" {
  export default class Rfb extends EventTarget {
    constructor(target: HTMLElement, url: string);
    viewOnly: boolean;
    focusOnClick: boolean;
    scaleViewport: boolean;
    clipViewport: boolean;
    dragViewport: boolean;
    background: string;
    disconnect(): void;
    sendKey(keysym: number, code: string | null, down?: boolean): void;
  }
}
