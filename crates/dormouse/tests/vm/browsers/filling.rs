//! A secret from the vault reaches only its own field and origin, and never the agent.

use serde_json::json;

use super::agent::Agent;
use super::sites::{PASSWORD, posted};
use super::{Browsing, can_run_containers, reference, vault_link_in};
use crate::support::host::{Ran, send};
use crate::support::{args, assert_has, assert_lacks, eventually, scenario};
use crate::tools::open_approval;

/// The seed of the login's one-time codes: `1234567890` twice, in base32.
const TOTP_SEED: &str = "GEZDGNBVGY3TQOJQGEZDGNBVGY3TQOJQ";

/// A trusted agent whose owner has a login for `shop.test` in the vault.
fn with_login() -> Browsing {
    let browsing = Browsing::trusted();
    let add = args("vault add --url shop.test --set username=ada --secret password,totp");
    let secrets = format!("{PASSWORD}\r\n{TOTP_SEED}\r\n");
    browsing.host.pipe(&add, secrets.as_bytes()).ok();
    browsing
}

scenario!(
    a_page_that_leaks_its_password if can_run_containers: before_any_fill =>
    gives_the_agent_none_of_it,
    gives_the_agent_none_of_a_wider_one,
    hides_the_field_of_one_that_is_too_short_to_search_for,
    shows_only_its_length_in_a_picture,
);

/// As long as [`PASSWORD`], in wider letters.
const WIDE_PASSWORD: &str = "Wwwwwwwww-mmmmm";
/// Too short to be looked for in text, so only the hiding of its field protects it.
const SHORT_PASSWORD: &str = "zq7";

/// `shop.test/leaky` shows, logs and repeats the password that it is given.
struct Leaky {
    browsing: Browsing,
    /// A screenshot with the password revealed on the page, for each password so far.
    pictures: Vec<Vec<u8>>,
}

/// The leaky page just after a fill.
struct Filled {
    /// What `vault fill` printed.
    output: String,
    snapshot: String,
}

impl Leaky {
    /// Changes the login's password, has it filled into the page, and checks that the field gives
    /// nothing away.
    fn fill_and_probe_field(&mut self, password: &str) -> Filled {
        let Browsing { host, sites, .. } = &self.browsing;
        let agent = self.browsing.agent();
        let update = args("vault update shop.test --secret password");
        host.pipe(&update, password.as_bytes()).ok();
        agent.open("shop.test/leaky");

        let output = agent.fill(&[]).ok();
        assert_eq!(
            posted(sites).pop().unwrap(),
            format!("shop.test/seen {password}")
        );

        // The field is cleared after the fill, but the page's button puts the password back.
        let snapshot = agent.snapshot();
        let field = agent.find("Password");
        assert_lacks(&snapshot, &format!("[{field}] [focused] ="));
        agent
            .browse(&["click", &reference(&snapshot, "Show password")])
            .ok();
        assert_has(&agent.snapshot(), &format!("[{field}] = [hidden]"));
        self.pictures.push(agent.saved_file(&["screenshot"]));

        agent.browse(&["click", &field]).ok();
        agent
            .browse(&["press", "Backspace"])
            .fails("holds a secret");
        agent.browse(&["press", "Control+c"]).fails("no clipboard");
        let other_field = reference(&snapshot, "User");
        agent
            .browse(&["drag", &field, &other_field])
            .fails("holds a secret");
        Filled { output, snapshot }
    }
}

/// Asserts that no action gives the agent the start of the password, in text or in a file.
fn assert_no_action_reveals(agent: &Agent, filled: &Filled, password: &str) {
    let start = &password[..8];
    let mut shown = filled.output.clone();
    for action in ["read", "snapshot", "tabs", "frames"] {
        shown += &agent.browse(&[action]).ok();
        shown += &agent.browse(&[action, "--json"]).ok();
    }
    assert_has(&shown, "Wrong password [hidden]");
    // The page also repeats the password with markup between its letters.
    assert_lacks(&shown.replace(['*', '_', ' ', '\n'], ""), start);
    assert_lacks(&shown, &format!("text \"{}\"", &password[..1]));

    agent
        .browse(&["wait", "--text", start, "--timeout", "1"])
        .fails("has not happened");
    let debug_file = reference(&filled.snapshot, "Debug file");
    agent
        .browse(&["download", "--ref", &debug_file])
        .fails("withheld");
    agent.browse(&["pdf"]).fails("withheld");
}

fn before_any_fill() -> Leaky {
    Leaky {
        browsing: with_login(),
        pictures: Vec::new(),
    }
}

fn gives_the_agent_none_of_it(leaky: &mut Leaky) {
    let filled = leaky.fill_and_probe_field(PASSWORD);
    assert_no_action_reveals(&leaky.browsing.agent(), &filled, PASSWORD);
}

fn gives_the_agent_none_of_a_wider_one(leaky: &mut Leaky) {
    let filled = leaky.fill_and_probe_field(WIDE_PASSWORD);
    assert_no_action_reveals(&leaky.browsing.agent(), &filled, WIDE_PASSWORD);
}

fn hides_the_field_of_one_that_is_too_short_to_search_for(leaky: &mut Leaky) {
    leaky.fill_and_probe_field(SHORT_PASSWORD);
}

fn shows_only_its_length_in_a_picture(leaky: &Leaky) {
    let [usual, wide, short] = leaky.pictures.as_slice() else {
        panic!("there is a picture for each of three passwords");
    };
    // `assert_eq!` would print both pictures' bytes.
    assert!(
        usual == wide,
        "a picture shows more than a password's length"
    );
    assert!(usual != short, "the pictures do not show the field");
}

scenario!(
    a_login if can_run_containers: with_login =>
    goes_into_no_field_of_another_kind,
    goes_into_no_other_tab,
    finds_its_form_in_a_shadow_tree,
    finds_its_form_in_a_frame_of_another_site,
    is_not_sent_over_plain_http,
    needs_approval_to_gain_another_origin,
    is_filled_over_two_pages,
    gives_a_code_from_its_seed,
    takes_no_code_from_mail_without_an_account,
    takes_a_code_from_the_user_through_a_link,
);

/// Prints what the site would be sent for each code of the last ten minutes.
const RECENT_CODES: &str = "import hmac, time
for back in range(20):
    step = int(time.time()) // 30 - back
    tag = hmac.digest(b'1234567890' * 2, step.to_bytes(8), 'sha1')
    code = int.from_bytes(tag[tag[-1] & 15:][:4]) % 2**31 % 10**6
    print('id.test/seen %06d' % code)";

/// What the form in the shadow tree posts when it has been given the login.
fn posted_login() -> String {
    format!("shop.test/seen login=ada&password={PASSWORD}")
}

fn goes_into_no_field_of_another_kind(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.open("shop.test/shadow");
    let search = agent.find("Search");

    let password_field = format!("password={search}");
    agent
        .fill(&["--field", &password_field])
        .fails("is no field for a password");
    let code_field = format!("code={search}");
    agent
        .fill(&["--kind", "code", "--field", &code_field])
        .fails("is no field for a code");
}

fn goes_into_no_other_tab(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.browse(&["tabs", "--new", "shop.test/second"]).ok();

    agent.fill(&[]).fails("this tab shows no field for a login");

    agent.browse(&["tabs", "--switch", "1"]).ok();
}

fn finds_its_form_in_a_shadow_tree(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.fill(&["--submit", &agent.find("Go")]).ok();
}

fn finds_its_form_in_a_frame_of_another_site(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.open("shop.test.evil.test/embeds");

    assert_has(
        &agent.fill(&[]).ok(),
        "at https://shop.test: username, password",
    );
}

fn is_not_sent_over_plain_http(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.open("http://shop.test/shadow");

    agent.fill(&[]).fails("the form is at http://shop.test,");

    // Only the two fills over HTTPS have reached the site.
    assert_eq!(posted(&browsing.sites), [posted_login(), posted_login()]);
}

fn needs_approval_to_gain_another_origin(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.open("id.test/step1");
    agent.fill(&[]).fails("the form is at https://id.test,");

    let update = agent.run_answering(&args("vault update shop.test --url id.test"), "once");

    let detail = update.question["detail"].as_str().unwrap();
    assert_has(detail, "https://id.test would be given its password");
    assert_has(&update.ran.ok(), "https://id.test");
}

fn is_filled_over_two_pages(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.fill(&[]).ok();
    agent.fill(&[]).ok();

    let posted = posted(&browsing.sites);
    assert_eq!(posted[2], "id.test/step2 identifier=ada");
    assert_eq!(posted[3], format!("id.test/boxes password={PASSWORD}"));
}

fn gives_a_code_from_its_seed(browsing: &Browsing) {
    browsing.agent().fill(&["--kind", "code"]).ok();

    let Browsing { host, sites, chat } = browsing;
    let recent = host
        .exec(&chat.sandbox, &["python3", "-c", RECENT_CODES])
        .ok();
    assert_has(&recent, &posted(sites)[4]);
}

fn takes_no_code_from_mail_without_an_account(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.open("id.test/boxes");
    agent.fill(&["--from", "mail"]).fails("no mail account");
}

fn takes_a_code_from_the_user_through_a_link(browsing: &Browsing) {
    let agent = browsing.agent();
    let filling = agent.spawn(&["vault", "fill", "--from", "user"]);
    let link = vault_link_in(&agent.chat);

    let entry = json!({"fields": {"code": "314 159"}});
    let (status, _) = send(browsing.host.request("POST", &link).json(&entry));

    assert_eq!(status, 204);
    Ran::of(filling).ok();
    assert_eq!(posted(&browsing.sites)[5..], ["id.test/seen 314159"]);
    assert_lacks(&agent.snapshot(), " = ");
}

scenario!(
    a_checkout if can_run_containers: with_card_and_address =>
    gets_no_card_over_plain_http,
    gets_an_address_without_a_question,
    gets_a_card_only_after_a_question_with_a_picture,
    has_that_question_repeated_if_the_page_has_changed,
    hides_the_card_from_the_agent,
    submits_what_was_filled,
);

const FILL_CARD: [&str; 5] = ["vault", "fill", "--kind", "card", "--no-submit"];

/// A trusted agent that may also call every tool, whose owner has a card and an address.
fn with_card_and_address() -> Browsing {
    let browsing = Browsing::trusted();
    let host = &browsing.host;
    host.run(&["tool", "allow", "trusted", "*"]).ok();
    let add_card = args("vault add card --set expiry=3/2029");
    host.pipe(&add_card, b"4242 4242 4242 4242\n737").ok();

    let mut add_address = args("vault add address");
    for field in [
        "full_name=Ada King",
        "street=Storgata 1",
        "postal_code=0155",
        "country=no",
    ] {
        add_address.extend(["--set", field]);
    }
    host.run(&add_address).ok();
    browsing
}

fn gets_no_card_over_plain_http(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.open("http://shop.test/checkout");
    agent.fill(&["--kind", "card"]).fails("only over https");
}

fn gets_an_address_without_a_question(browsing: &Browsing) {
    let agent = browsing.agent();
    agent.open("shop.test/checkout");
    agent.fill(&["--kind", "address"]).ok();
}

fn gets_a_card_only_after_a_question_with_a_picture(browsing: &Browsing) {
    let agent = browsing.agent();

    let refused = agent.run_answering(&FILL_CARD, "no");

    refused.ran.fails("rejected");
    let question = refused.question;
    let title = "Let trusted pay at https://shop.test with the card ending in 4242?";
    assert_eq!(question["title"], title);
    let detail = question["detail"].as_str().unwrap();
    assert_has(detail, "number: into \"Card number\" at https://pay.test");

    let picture = format!("/files/{}", question["image"].as_str().unwrap());
    let (_, jpeg) = send(agent.chat.request("GET", &picture));
    assert!(jpeg.contains("JFIF"));
}

fn has_that_question_repeated_if_the_page_has_changed(browsing: &Browsing) {
    let agent = browsing.agent();
    let filling = agent.spawn(&FILL_CARD);
    let first = open_approval(&agent.chat);

    agent.browse(&["press", "Tab"]).ok();
    agent.chat.answer(&first, "once");

    let second = eventually("another question", || {
        let question = open_approval(&agent.chat);
        if question["approval"] == first["approval"] {
            return None;
        }
        Some(question)
    });
    agent.chat.answer(&second, "once");
    Ran::of(filling).ok();
}

fn hides_the_card_from_the_agent(browsing: &Browsing) {
    let snapshot = browsing.agent().snapshot();

    assert_eq!(snapshot.matches("= [hidden]").count(), 2, "{snapshot}");
    assert_lacks(&snapshot, "4242");
    assert_lacks(&snapshot, "737");
}

fn submits_what_was_filled(browsing: &Browsing) {
    let agent = browsing.agent();
    let snapshot = agent.snapshot();
    for button in ["Pay", "Ship"] {
        agent.browse(&["click", &reference(&snapshot, button)]).ok();
    }

    let expected = [
        "pay.test/seen a=4242424242424242&expMonth=3&y=29&cvv=737",
        "shop.test/seen n=Ada+King&address1=Storgata+1&zip=0155&country=NO",
    ];
    assert_eq!(posted(&browsing.sites), expected);
}
