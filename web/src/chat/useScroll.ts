// Follows the end of a transcript while the reader is there, and otherwise keeps their view still.
//
// Not every browser has scroll anchoring, so it is turned off in all of them and done here.

import type { RefObject } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { useFlag } from "../ui/hooks";

const NEAR_END_PX = 24;

interface Scroll {
  /** The element that scrolls. Its only child must hold the rows. */
  viewport: RefObject<HTMLDivElement>;
  isAtEnd: boolean;
  scrollToEnd: () => void;
}

/** A row in view, and where it was. If the row moves, the view moves with it. */
interface Anchor {
  row: HTMLElement;
  offsetTop: number;
}

function distanceToEnd(scroller: HTMLElement): number {
  return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
}

function findAnchor(content: Element, scrollTop: number): Anchor | undefined {
  // The first row can grow at its start, and so be replaced, when earlier events come.
  const [, ...rows] = content.querySelectorAll<HTMLElement>(".row");
  const row = rows.find(({ offsetTop, offsetHeight }) => offsetTop + offsetHeight > scrollTop);
  return row && { row, offsetTop: row.offsetTop };
}

export function useScroll(): Scroll {
  const viewport = useRef<HTMLDivElement>(null);
  const following = useFlag(true);

  useLayoutEffect(() => {
    const scroller = viewport.current;
    const content = scroller?.firstElementChild;
    if (!scroller || !content) return;

    let anchor: Anchor | undefined;
    let lastScrollTop = 0;
    const hasScrolledUp = (): boolean => scroller.scrollTop < lastScrollTop - 1;
    const recordPosition = (): void => {
      lastScrollTop = scroller.scrollTop;
      if (distanceToEnd(scroller) < NEAR_END_PX) following.set(true);
      anchor = following.latest.current ? undefined : findAnchor(content, lastScrollTop);
    };

    const onScroll = (): void => {
      if (hasScrolledUp()) following.set(false);
      recordPosition();
    };
    const onResize = (): void => {
      // The reader may have moved since the last scroll event. A view that is still at the very
      // end was moved by the browser, because the content shrank.
      const isClamped = distanceToEnd(scroller) < 2;
      if (hasScrolledUp() && !isClamped) following.set(false);

      if (following.latest.current) {
        scroller.scrollTop = scroller.scrollHeight;
      } else if (anchor?.row.isConnected) {
        const shift = anchor.row.offsetTop - anchor.offsetTop;
        if (shift !== 0) scroller.scrollTop += shift;
      }
      recordPosition();
    };
    const onClick = ({ target }: MouseEvent): void => {
      // A reader who opens something to read it must not be scrolled away.
      if ((target as Element).closest("summary")) following.set(false);
    };

    const observer = new ResizeObserver(onResize);
    observer.observe(scroller);
    observer.observe(content);
    scroller.addEventListener("scroll", onScroll, { passive: true });
    scroller.addEventListener("click", onClick);
    return () => observer.disconnect();
  }, []);

  const scrollToEnd = (): void => {
    following.set(true);
    viewport.current?.scrollTo(0, viewport.current.scrollHeight);
  };
  return { viewport, isAtEnd: following.value, scrollToEnd };
}
