//! The wording by which mail about signing in is told from other mail.
//!
//! Each entry is a regular expression. Case and accents are ignored, a space also matches a hyphen
//! or a line break, and `\b` is an ASCII word boundary. So `\b` is of no use beside other scripts,
//! and no class may contain a space.

/// Names that only a sign-in secret has.
pub const SECRET_NAMES: &[&str] = &[
    // English
    r"\b(verification|security|authentication|authori[sz]ation|activation|validation|recovery|backup) (code|pin)s?\b",
    r"\b(log ?in|log ?on|sign ?in|sign ?on|reset|single use|temporary|two factor|two step|2fa|mfa|guard) (code|pin)s?\b",
    r"\b(one ?time (code|pin|password|key)|(temporary|new|initial) password|verification number|passcode|otp)\b",
    // German, Dutch and the Nordic languages
    r"(bestätigungs|sicherheits|verifizierungs|anmelde|einmal|aktivierungs|freischalt) ?code",
    r"einmal(passwort|kennwort)",
    r"(verificatie|beveiligings|inlog|bevestigings)code|eenmalige? (code|wachtwoord)",
    r"(verifierings|säkerhets|engångs|inloggnings|bekræftelses|bekreftelses|sikkerheds|sikkerhets|engangs)kod",
    r"vahvistuskoodi|turvakoodi|kirjautumiskoodi",
    // French, Spanish, Portuguese, Italian and Romanian
    r"\bcode (de (vérification|sécurité|connexion|validation)|d'(authentification|activation)|à usage unique)",
    r"\bmot de passe (temporaire|provisoire|à usage unique)",
    r"\bcódigo de (verifica|seguridad|segurança|acces|acesso|inicio de sesión|un solo uso|uso único|autentica)\S*",
    r"\b(contraseña|clave|senha) (temporal|temporária|provisória|dinámica|de un solo uso)",
    r"\bcodice (di (verifica|sicurezza|accesso)|monouso|temporaneo)",
    r"\bcod(ul)? de (verificare|securitate)",
    // Polish, Czech, Hungarian and Turkish
    r"\bkod (weryfikacyjny|jednorazowy|bezpieczeństwa|logowania)",
    r"\b(ověřovací|bezpečnostní|ellenőrző|biztonsági) ?kód",
    r"\b(doğrulama|güvenlik|onay) kodu\S*|\btek kullan[ıi]ml[ıi]k (şifre|kod)\S*",
    // Russian, Ukrainian and Greek
    r"код (подтверждения|безопасности|для входа|авторизации|підтвердження|для входу)",
    r"(проверочный|одноразов\S+) код",
    r"(временный|одноразов\S+|тимчасовий) пароль|κωδικός? (επαλήθευσης|ασφαλείας)",
    // Chinese, Japanese and Korean
    r"验证码|驗證碼|校验码|动态密码|動態密碼|安全代码|認證碼|临时密码",
    r"(認証|確認|セキュリティ|ログイン)コード|認証番号|ワンタイム(パスワード|コード)|仮パスワード",
    r"인증 ?(번호|코드)|보안 ?코드|임시 ?비밀번호",
    // Arabic, Persian, Hebrew, Hindi, Thai, Vietnamese and Indonesian
    r"رمز (التحقق|الأمان|التأكيد|الدخول)|کد (تایید|تأیید)|קוד ה?(אימות|אבטחה)",
    r"(सत्यापन|सुरक्षा) कोड|ओटीपी",
    r"รหัสยืนยัน|\bmã xác (minh|thực|nhận)|\bkode (verifikasi|keamanan)",
];

/// Words for a code of any kind.
pub const CODE_WORDS: &[&str] = &[
    r"\b(codes?|pin|tan|token|password|código|clave|senha|contraseña|codice|codul|kod[eu]?|koden|kodunuz|koodi)\b",
    r"\b(passwort|kennwort|zugangscode|mot de passe|wachtwoord)\b",
    r"код|пароль|κωδικ|代码|代碼|密码|密碼|コード|パスワード|코드|비밀번호|رمز|كود|קוד|कोड|รหัส",
];

/// Names of codes that open no account. They are removed before the others are looked for.
pub const HARMLESS_CODES: &[&str] = &[
    r"\b(promo|promotion|promotional|discount|coupon|voucher|offer|referral|gift|zip|post|postal|area|country) codes?\b",
    r"\b(tracking|booking|reservation|order|product|item|reference|sort|swift|branch|tax|dress|qr|bar) codes?\b",
    r"\b(error|status|exit|return|response|source) codes?\b",
    r"\bcode (reviews?|of conduct|freeze|base|coverage)\b",
    r"\bcode (promo\S*|postal|de (réduction|suivi|réservation)|article)",
    r"\b(rabatt|gutschein|aktions) code",
    r"\bcódigo (postal|promocional|de (descuento|desconto|seguimiento|rastre\S+|reserva|pedido|producto|barras))",
    r"\bcodice (sconto|fiscale|postale|ordine|prodotto|cliente|di prenotazione)",
    r"\bkod (pocztowy|rabatowy)",
    r"(промо|штрих) ?код|код (заказа|товара|брони\S*|ошибки)|(クーポン|商品|バー|QR)コード|(优惠|商品|错误)代码",
    r"(할인|쿠폰|상품) ?코드",
];

/// What a link does when it takes over an account.
pub const LINK_PURPOSES: &[&str] = &[
    // English
    r"\b(reset|resetting|recover|set|choose|create) (\S+ ){0,3}password\b",
    r"\bpassword (reset|recovery)\b",
    r"\b(request\S*|asked) to change (\S+ )?password\b",
    r"\b(log|sign) ?in (with|using) (this|the) (link|button)\b",
    r"\b(magic|log ?in|sign ?in|sign ?on|verification|activation|one time|single use|reset|recovery) link\b",
    r"\b(verify|confirm|activate|recover|unlock) (your|my|this) (\S+ ){0,2}(e ?mail|account|identity|device|log ?in|sign ?in)\b",
    r"\b(link|button|here|below) to (log|sign) ?(you )?in\b",
    r"\b(verify e ?mail|confirm e ?mail|account recovery)\b",
    // German, Dutch and the Nordic languages
    r"(passwort|kennwort)\S* (\S+ ){0,3}(zurück(zu)?setzen|festlegen)",
    r"zurücksetzen (\S+ ){0,2}(passwort|kennwort)",
    r"(anmelde|bestätigungs|aktivierungs|inlog|inloggnings) ?l[iä]nk",
    r"(e ?mail( adresse)?|konto) (zu )?(bestätigen|aktivieren)",
    r"wachtwoord (\S+ ){0,2}(opnieuw|herstellen|resetten)|återställ\S* (\S+ )?lösenord",
    r"nulstil\S* (\S+ )?adgangskode",
    r"tilbakestill\S* (\S+ )?passord|(nollaa|palauta|vaihda) salasana",
    // French, Spanish, Portuguese and Italian
    r"réinitialis\S+ (\S+ ){0,2}mot de passe|\blien (de connexion|magique)",
    r"(confirme|vérifie)[rz] votre (adresse e|e ?mail|compte)",
    r"(restablec|recuper|redefini|reimpost|ripristin)\S+ (\S+ ){0,3}(contraseña|senha|palavra passe|password)",
    r"\b(enlace|link) (mágico|de (acceso|acesso|inicio de sesión)|di accesso)",
    r"\b(verifi|confirm|conferm)\S+ (tu|su|seu|sua|il tuo) (correo|cuenta|conta|e ?mail|account)",
    // Polish, Czech, Turkish, Russian, Ukrainian and Greek
    r"reset\S* hasł|obnov\S+ hesl|(şifre|parola)\S* s[ıi]f[ıi]rla|επαναφορά (\S+ )?κωδικ",
    r"(сброс|восстанов|скидання|скинути|віднов)\S* (\S+ )?парол|ссылк\S+ для входа",
    r"подтверд\S+ (\S+ )?(почт|e ?mail|аккаунт)",
    // Chinese, Japanese and Korean
    r"(重置|重设|重設|找回)(您的|你的)?密[码碼]|密[码碼](重置|重設)|登录链接|登入連結|验证(您的|你的)?(邮箱|电子邮件)",
    r"パスワード[のを]?(再設定|リセット)|ログイン用?(リンク|URL)|비밀번호를? ?(재설정|초기화)|로그인 ?링크",
    // Arabic, Hebrew, Hindi, Thai, Vietnamese and Indonesian
    r"إعادة تعيين كلمة|איפוס ה?סיסמ|पासवर्ड रीसेट|รีเซ็ตรหัสผ่าน|đặt lại mật khẩu",
    r"(atur|setel) ulang (kata )?sandi",
];

/// Words for a lost password. They count only in a subject or a short message, since many a footer
/// has them.
pub const LOST_PASSWORD: &[&str] = &[
    r"\b(forgot(ten)?|lost) (your )?password|passwort vergessen|wachtwoord vergeten",
    r"mot de passe oublié",
    r"olvid\S+ (\S+ )?contraseña|esquec\S+ (\S+ ){0,2}senha|password dimenticata|забыли пароль",
    r"忘记密码",
];

/// Words for signing in or proving who one is, which ordinary mail has too.
pub const SIGN_IN_WORDS: &[&str] = &[
    r"\b(sign(ing)? ?in|log(ging)? ?in|log ?on|verify|authenticate|two factor|2fa)\b",
    r"\b(anmeld|einlogg|inlogg|connexion|connecter|iniciar? sesión|inicio de sesión|acced[ei]|entrar\b|zaloguj|giriş)",
    r"войти|входа|вход в|увійти|登录|登入|ログイン|サインイン|로그인|تسجيل الدخول|đăng nhập",
];

/// The warnings that come with a secret: it expires, it must not be shared, or someone else may
/// have asked for it.
pub const WARNINGS: &[&str] = &[
    r"\b(expires?|valid|good) (only )?(in|for|after) (\S+ ){1,3}(min|hour)|\bwithin \S+ minutes",
    r"\b(only be used|works) once",
    r"\b(do not|don't|never) share\b|\b(did not|didn't) (request|ask|try|attempt)",
    r"\b(wasn't|was not) you\b",
    r"minuten (\S+ )?(gültig|geldig)|nicht angefordert",
    r"\b(expire|valable|caduca|expira|válido|scade) (\S+ ){1,3}minut",
    r"\b(ne (le )?partagez|no (lo )?compartas|não compartilhe|non condivider)|никому не",
    r"не запрашивали|действ\S+ (\S+ ){1,3}минут",
    r"分钟内有效|分鐘內有效|请勿泄露|分間有効|心当たり|분 ?(동안|간) ?유효",
];

/// Words after which a number identifies something ordinary.
pub const NUMBER_LABELS: &[&str] = &[
    r"\b(order|invoice|receipt|tracking|booking|reservation|ticket|case|issue|reference|ref|customer (number|no|id)|item|sku|flight)",
    r"\b(parcel|shipment|room|suite|box|phone|tel|fax|ending( in)?|pr|build|commit|version|line)",
    r"\b(bestell|rechnung|kunden|auftrag|sendung|commande|facture|pedido|factura|fatura|ordine|fattura|zamówieni)[a-z]*",
    r"(заказ|сч[её]т|замовлення)[а-я]*|订单|訂單|注文|주문",
];

/// Words of shops and carriers, whose codes of letters and digits are coupons and references.
pub const COMMERCE_WORDS: &[&str] = &[
    r"% ?(off|rabatt|de )",
    r"\b(checkout|discount|sale|coupon|shipping|flight|booking|reservation|itinerary|hotel)\b",
    r"\b(order|invoice|receipt|total|rabatt|bestellung|rechnung|commande|facture|pedido|descuento|sconto)\b",
    r"скидк|заказ",
];

/// Parts of the address of a link that signs in.
pub const SIGN_IN_PATHS: &[&str] = &[
    r"reset|recover|passw|magic|verif|activat|log_?in|log-in|sign_?in|sign-in|one-?time|oobcode",
    r"\b(o?auth|otp|sso|session)\b|(confirm|confirmation|auth|access)_token",
    r"confirm.?(email|account)|(email|account).?confirm",
];

/// Words in the names of usual pages. A link that ends in one of them does not end in a token.
pub const PAGE_NAMES: &[&str] = &[
    r"\b(log ?in|sign ?(in|up)|forgot|reset|password|account|settings|security|profile|preferences|dashboard|home)\b",
    r"\b(help|support|contact|faqs?|docs|about|privacy|terms|legal|blog|news|unsubscribe|html?|aspx)\b",
    r"\b(order|invoice|statement|message|notification|payment|project)s?\b",
    r"\b(billing|inbox|portal)\b",
];
