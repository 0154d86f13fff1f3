// The benchmark of opening a long chat. docs/reference/performance.md has the method.

import { api, expect, test, untilIdle } from "./phone.js";

const ROUNDS = 11;

test("opening a chat of 10,000 events, beside one of 100", async ({ device }) => {
  const chats = [];
  for (const count of [100, 10_000]) {
    const chat = await api("POST", "/api/v1/agents/coder/chats", { sandbox: chats[0]?.sandbox });
    await api("POST", `/api/v1/chats/${chat.id}/messages`, { text: `many ${count}` });
    await untilIdle(chat);
    chats.push({ ...(await api("GET", `/api/v1/chats/${chat.id}`)), times: [] });
    expect(chats.at(-1).last_seq).toBeGreaterThanOrEqual(count);
  }
  let firstLoad;
  for (let round = 0; round < ROUNDS; round++) {
    const phone = await (await device()).pair();
    await expect(phone.link(/many/)).toHaveCount(2);
    await phone.page.evaluate(() => navigator.serviceWorker.ready);
    firstLoad ??= phone.network.received;
    for (const chat of round % 2 ? chats : [...chats].reverse()) {
      const time = await phone.page.evaluate(async (id) => {
        const started = performance.now();
        const frame = () => new Promise(requestAnimationFrame);
        location.hash = `#/chat/${id}`;
        while (!document.querySelector(".rows")?.textContent.includes("that was all"))
          await frame();
        await frame();
        return performance.now() - started;
      }, chat.id);
      chat.times.push(time);
      await phone.link("Back").tap();
      await expect(phone.log).toHaveCount(0);
    }
    await phone.page.close();
  }
  const [short, long] = chats.map(({ times }) => times.sort((a, b) => a - b)[ROUNDS >> 1]);
  console.log(
    `10,000 events: ${long.toFixed(0)} ms; 100 events: ${short.toFixed(0)} ms; ratio ${(long / short).toFixed(2)}`,
  );
  console.log(`from a pairing link to the list of chats: ${(firstLoad / 1000).toFixed(0)} kB`);
});
