// Follows the end of a transcript while the reader is there, and otherwise leaves their view where it is.

import type { RefObject } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

const NEAR_PX = 24;

interface Scroll {
  view: RefObject<HTMLDivElement>;
  atEnd: boolean;
  toEnd: () => void;
}

/** The view's only child holds the rows. Not every browser anchors a scroll position, so none is left to. */
export function useScroll(): Scroll {
  const [view, following, [atEnd, setAtEnd]] = [
    useRef<HTMLDivElement>(null),
    useRef(true),
    useState(true),
  ];
  const follow = (is: boolean): void => setAtEnd((following.current = is));

  useLayoutEffect(() => {
    const [outer, inner] = [view.current, view.current?.firstElementChild];
    if (!outer || !inner) return;
    let [anchor, top]: [{ row: HTMLElement; top: number } | undefined, number] = [undefined, 0];
    const endOf = (row: HTMLElement): number => row.offsetTop + row.offsetHeight;
    const mark = (): void => {
      top = outer.scrollTop;
      if (outer.scrollHeight - top - outer.clientHeight < NEAR_PX) follow(true);
      // The first row can grow at its start, and so be replaced, when earlier events come.
      const row = following.current
        ? undefined
        : [...inner.querySelectorAll<HTMLElement>(".row")].slice(1).find((one) => endOf(one) > top);
      anchor = row && { row, top: row.offsetTop };
    };
    const onScroll = (): void => {
      if (outer.scrollTop < top - 1) follow(false);
      mark();
    };
    const keep = new ResizeObserver(() => {
      // The reader may have moved since the last scroll event.
      const isClamped = outer.scrollHeight - outer.scrollTop - outer.clientHeight < 2;
      if (outer.scrollTop < top - 1 && !isClamped) follow(false);
      if (following.current) outer.scrollTop = outer.scrollHeight;
      else if (anchor?.row.isConnected && anchor.row.offsetTop !== anchor.top)
        outer.scrollTop += anchor.row.offsetTop - anchor.top;
      mark();
    });
    [outer, inner].forEach((element) => keep.observe(element));
    outer.addEventListener("scroll", onScroll, { passive: true });
    // Opening something to read it is leaving the end.
    outer.addEventListener(
      "click",
      ({ target }) => (target as Element).closest("summary") && follow(false),
    );
    return () => keep.disconnect();
  }, []);

  const toEnd = (): void => {
    follow(true);
    view.current?.scrollTo(0, view.current.scrollHeight);
  };
  return { view, atEnd, toEnd };
}
