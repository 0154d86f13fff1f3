//! That a secret reaches its own field and origin, and comes back in nothing.

use serde_json::json;

use super::{Agent, PASSWORD, Ran, link_in, posted, reference, start};
use crate::support::host::send;
use crate::support::{Host, assert_has, eventually, holds};
use crate::tools::open_approval;

const SEED: &str = "GEZDGNBVGY3TQOJQGEZDGNBVGY3TQOJQ";

fn add_login(host: &Host) {
    let add = [
        "vault",
        "add",
        "--url",
        "shop.test",
        "--set",
        "username=ada",
        "--secret",
        "password,totp",
    ];
    host.pipe(&add, format!("{PASSWORD}\r\n{SEED}\r\n").as_bytes())
        .ok();
}

#[test]
fn a_page_that_shows_logs_and_repeats_the_password_gives_the_agent_none_of_it() {
    let Some((host, sites)) = start() else { return };
    let agent = Agent::trusted(&host);
    add_login(&host);
    // The short one is too short to be looked for in text, so only its field's being hidden keeps it.
    let pictures = [PASSWORD, "Wwwwwwwww-mmmmm", "zq7"].map(|password| {
        host.pipe(
            &["vault", "update", "shop.test", "--secret", "password"],
            password.as_bytes(),
        )
        .ok();
        agent.browse(&["navigate", "shop.test/leaky"]).ok();
        let mut said = agent.fill(&[]).ok();
        assert_eq!(
            posted(&sites).pop().unwrap(),
            format!("shop.test/seen {password}")
        );
        let (page, field) = (agent.browse(&["snapshot"]).ok(), agent.find("Password"));
        assert!(
            !page.contains(&format!("[{field}] [focused] =")),
            "it is not cleared: {page}"
        );
        agent
            .browse(&["click", &reference(&page, "Show password")])
            .ok();
        assert_has(
            &agent.browse(&["snapshot"]).ok(),
            &format!("[{field}] = [hidden]"),
        );
        let picture = agent.file(&["screenshot"]);
        agent.browse(&["click", &field]).ok();
        agent
            .browse(&["press", "Backspace"])
            .fails("holds a secret");
        agent.browse(&["press", "Control+c"]).fails("no clipboard");
        agent
            .browse(&["drag", &field, &reference(&page, "User")])
            .fails("holds a secret");
        if password.len() > 3 {
            for action in ["read", "snapshot", "tabs", "frames"] {
                said += &(agent.browse(&[action]).ok() + &agent.browse(&[action, "--json"]).ok());
            }
            assert_has(&said, "Wrong password [hidden]");
            let letters: String = said
                .chars()
                .filter(|letter| !"*_ \n".contains(*letter))
                .collect();
            assert!(
                !letters.contains(&password[..8])
                    && !said.contains(&format!("text \"{}\"", &password[..1])),
                "{said}"
            );
            agent
                .browse(&["wait", "--text", &password[..8], "--timeout", "1"])
                .fails("has not happened");
            agent
                .browse(&["download", "--ref", &reference(&page, "Debug file")])
                .fails("withheld");
            agent.browse(&["pdf"]).fails("withheld");
        }
        picture
    });
    assert!(
        pictures[0] == pictures[1] && pictures[0] != pictures[2],
        "a picture shows more than a password's length"
    );
}

#[test]
fn a_login_finds_its_form_in_a_shadow_tree_a_frame_or_two_pages_and_goes_nowhere_else() {
    let Some((host, sites)) = start() else { return };
    let agent = Agent::trusted(&host);
    add_login(&host);
    let (open, sent) = (
        |url| drop(agent.browse(&["navigate", url]).ok()),
        format!("shop.test/seen login=ada&password={PASSWORD}"),
    );
    open("shop.test/shadow");
    agent
        .fill(&["--field", &format!("password={}", agent.find("Search"))])
        .fails("is no field for a password");
    agent
        .fill(&[
            "--kind",
            "code",
            "--field",
            &format!("code={}", agent.find("Search")),
        ])
        .fails("is no field for a code");
    agent.browse(&["tabs", "--new", "shop.test/second"]).ok();
    agent.fill(&[]).fails("this tab shows no field for a login");
    agent.browse(&["tabs", "--switch", "1"]).ok();
    agent.fill(&["--submit", &agent.find("Go")]).ok();
    open("shop.test.evil.test/embeds");
    assert_has(
        &agent.fill(&[]).ok(),
        "at https://shop.test: username, password",
    );
    open("http://shop.test/shadow");
    agent.fill(&[]).fails("the form is at http://shop.test,");
    assert_eq!(posted(&sites), [&*sent; 2]);

    open("id.test/step1");
    agent.fill(&[]).fails("the form is at https://id.test,");
    let (widened, asked) = agent.answered(
        &["vault", "update", "shop.test", "--url", "id.test"],
        "once",
    );
    assert_has(&widened.ok(), "https://id.test");
    assert_has(
        asked["detail"].as_str().unwrap(),
        "https://id.test would be given its password",
    );
    for options in [&[][..], &[], &["--kind", "code"]] {
        agent.fill(options).ok();
    }
    let all = posted(&sites);
    assert_eq!(
        all[2..4],
        [
            "id.test/step2 identifier=ada".to_owned(),
            format!("id.test/boxes password={PASSWORD}")
        ]
    );
    let totp = "import hmac, time\nfor back in range(20):\n tag = hmac.digest(b'1234567890' * 2, (int(time.time()) // 30 - back).to_bytes(8), 'sha1')\n \
         print('id.test/seen %06d' % (int.from_bytes(tag[tag[-1] & 15:][:4]) % 2**31 % 10**6))";
    assert_has(
        &host
            .run(&["exec", &agent.0.sandbox, "--", "python3", "-c", totp])
            .ok(),
        &all[4],
    );

    open("id.test/boxes");
    agent.fill(&["--from", "mail"]).fails("no mail account");
    let (filling, link) = (
        agent.spawn(&["vault", "fill", "--from", "user"]),
        link_in(&agent.0, 0),
    );
    assert_eq!(
        send(
            host.request("POST", &link)
                .json(&json!({"fields": {"code": "314 159"}}))
        )
        .0,
        204
    );
    Ran::of(filling).ok();
    assert_eq!(posted(&sites)[5..], ["id.test/seen 314159"]);
    assert!(!agent.browse(&["snapshot"]).ok().contains(" = "));
}

#[test]
fn a_card_always_asks_with_a_picture_and_asks_again_if_the_page_has_changed() {
    let Some((host, sites)) = start() else { return };
    let agent = Agent::trusted(&host);
    host.run(&["tool", "allow", "trusted", "*"]).ok();
    host.pipe(
        &["vault", "add", "card", "--set", "expiry=3/2029"],
        b"4242 4242 4242 4242\n737",
    )
    .ok();
    let address = [
        "full_name=Ada King",
        "street=Storgata 1",
        "postal_code=0155",
        "country=no",
    ]
    .map(|pair| ["--set", pair]);
    host.run(&[&["vault", "add", "address"], address.as_flattened()].concat())
        .ok();
    agent
        .browse(&["navigate", "http://shop.test/checkout"])
        .ok();
    agent.fill(&["--kind", "card"]).fails("only over https");
    agent.browse(&["navigate", "shop.test/checkout"]).ok();
    agent.fill(&["--kind", "address"]).ok();

    let fill = ["vault", "fill", "--kind", "card", "--no-submit"];
    let (refused, asked) = agent.answered(&fill, "no");
    refused.fails("rejected");
    assert_eq!(
        asked["title"],
        "Let trusted pay at https://shop.test with the card ending in 4242?"
    );
    assert_has(
        asked["detail"].as_str().unwrap(),
        "number: into \"Card number\" at https://pay.test",
    );
    let picture = agent.0.request(
        "GET",
        &format!("/files/{}", asked["image"].as_str().unwrap()),
    );
    assert!(holds(send(picture).1.as_bytes(), "JFIF"));

    let (filling, first) = (agent.spawn(&fill), open_approval(&agent.0));
    agent.browse(&["press", "Tab"]).ok();
    agent.0.answer(&first, "once");
    let again = eventually("another question", || {
        Some(open_approval(&agent.0)).filter(|asked| asked["approval"] != first["approval"])
    });
    agent.0.answer(&again, "once");
    Ran::of(filling).ok();
    let page = agent.browse(&["snapshot"]).ok();
    assert!(
        page.matches("= [hidden]").count() == 2 && !page.contains("4242") && !page.contains("737"),
        "{page}"
    );
    ["Pay", "Ship"]
        .iter()
        .for_each(|button| drop(agent.browse(&["click", &reference(&page, button)]).ok()));
    assert_eq!(
        posted(&sites),
        [
            "pay.test/seen a=4242424242424242&expMonth=3&y=29&cvv=737",
            "shop.test/seen n=Ada+King&address1=Storgata+1&zip=0155&country=NO"
        ]
    );
}
