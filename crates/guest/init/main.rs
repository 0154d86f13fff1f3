//! The guest's `/init`.

fn main() {
    dormouse_guest::main();
}
