"""What columns are usually called, and what `--columns` says that they are."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

from gpan.core.errors import InputError, unknown

# The best names first. Two columns with names from one line are equally good, so the user is asked.
# data.rules=3 does not know the names with a star.
_USUAL = {
    "session": (
        "sessionid sessionkey sessid visitid gasessionid usersession domainsessionid",
        "session sessionno visit sid",
        "invoiceno invoice invoiceid invoicenumber orderid ordernumber orderno transactionid basketid",
        "*ordersid *orderkey *ordername *basket *receipt *receiptid *receiptno *receiptnumber "
        "*transaction *transactionno *transactionnumber *billno *tiorderid *bestellnummer",
    ),
    "user": (
        "userid reviewerid userkey",
        "visitorid fullvisitorid anonymousid userpseudoid domainuserid",
        "customerid memberid clientid cookieid accountid",
        "user username uid reviewer visitor customer",
        "distinctid customerno customernumber",
        "*householdid *householdkey *household *buyerid *shopperid *subscriberid *loyaltyid *memberno "
        "*membernumber *customerkey *kundennummer",
        "*email *customeremail *billingemail *emailbilling *buyeremail *emailaddress",
        "deviceid networkuserid",
    ),
    "item": (
        "parentasin",
        "itemid productid itemkey",
        "item",
        "asin sku skuid articleid movieid trackid songid bookid videoid contentid gameid businessid isbn "
        "stockcode productcode itemno",
        "items iid aid product article movie track song book",
        "lineitemsku productsku itemsku variantsku tisku variantid itemcode",
        "*productnumber *articlenumber *itemnumber *artikelnummer",
    ),
    "items": ("itemids productids itemlist itemsequence itemidlist itemidseq",),
    "prefix": (),
    "rating": ("rating ratings overall stars starrating bookrating userrating", "score reviewscore"),
    "time": (
        "timestamp ts unixreviewtime unixtime epoch eventtime eventtimestamp timestampms",
        "datetime time",
        "createdat occurredat",
        "derivedtstamp invoicedate orderdate purchasedate transactiondate orderedat timestamps",
        "date eventdate reviewtime reviewdate",
        "collectortstamp originaltimestamp tdat dt",
        "dvcecreatedtstamp receivedat",
        "*transactiontimestamp *ordertimestamp *purchasetimestamp *transactiondatetime *orderdatetime "
        "*eventdatetime *purchasedat *datecreated *createddate",
    ),
    "clock": ("timeofday clock",),
    "type": (
        "eventtype eventname actiontype behaviortype interactiontype",
        "event action behavior",
        "type",
        "*transactiontype *orderstatus",
    ),
    "quantity": (
        "*quantity *qty *lineitemquantity *itemquantity *productquantity *qtyordered *quantityordered "
        "*orderedquantity *orderqty *productqty *tiquantity *netquantity *units *menge *anzahl "
        "*quantitysold *qtysold *unitssold *netitemssold *cantidad *quantite *quantita *quantidade",
    ),
    "order": ("timeframe", "step sequence seq"),
}
ROLES = tuple(_USUAL)
_RANKS = {
    name.lstrip("*"): (role, rank)
    for role, lines in _USUAL.items()
    for rank, line in enumerate(lines)
    for name in line.split()
}
_RANKS_3 = {name: found for name, found in _RANKS.items() if name in _USUAL[found[0]][found[1]].split()}
VISITOR = _RANKS["visitorid"]
"""The role and rank of ids that stand for a browser, signed in or not."""
ORDER = _RANKS["orderid"][1]
"""From this rank on, a session is an order or a basket."""
_GUESTS = "-1,-1.0,na,guest,(guest),guest user,guest customer,gast,walk-in,walk in,anonymous,anon,unknown"
GUEST_IDS = (*_GUESTS.split(","), *("0" * width for width in range(1, 17)))
"""What shops write, in lower case, for a customer without an account."""
_NOUNS = "(product|item|order|purchase|checkout|cart|basket|bag|wishlist|list|recommendation|partially|wc|s)*"
_NO_INTEREST = re.compile(
    "viewitemlist|viewpromotion|viewsearchresults"  # GA4
    "|productlistviewed|productlistfiltered|promotionviewed|productssearched"  # Segment
    "|listview|promoview|collectionviewed|searchsubmitted"  # Snowplow, and Shopify's pixel
    "|categorypageview|homepageview|recommendations?(served|viewed)"
    "|.*impressions?|.*refund.*|.*(remove|delete)d?from.*|return(initiated|requested)"
    "|void(ed)?|creditnote|retoure|storno|storniert"
    f"|{_NOUNS}(impression|exposure|shown|displayed|remove|removed|removal|delete|deleted|return|returned"
    f"|cancel|cancell?ed|cancellation|chargeback|failed|disliked?|unliked?|unfavou?rited?|thumbsdown){_NOUNS}"
)
"""Whole plain names, since a column `type` may as well hold a product's: `Hair removal`."""
INNER = 10
"""Added to the rank of a field that is known only by the last part of its name, as `properties.sku` is."""
_SYNONYMS = {name: role for name, (role, _) in _RANKS.items()} | {role: role for role in ROLES}
_ENTITIES = ("product", "item", "article", "movie", "user", "customer", "visitor", "session", "traits")
_SKIP = ("", "skip", "none", "ignore")
_OPTIONS = ("dates", "encoding", "files")
DATES = ("day-first", "month-first", "year-first", "spreadsheet", "seconds")


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """`Item ID`, `itemId`, `item_id:token` and `Item id (text)` are one name."""
    bare = re.sub(
        r":(token|float)(_seq)?\s*$|\s*[(\[].*[)\]]\s*$", "", unicodedata.normalize("NFKD", name.lower())
    )
    return "".join(filter(str.isalnum, bare))


def usual(name: str, rules: int = 4) -> tuple[str, int]:
    """The role that a column of this name usually has, or "", and the name's rank."""
    *parents, last = map(plain, name.split("."))
    ranks = _RANKS if rules > 3 else _RANKS_3
    role, rank = ranks.get(last, ("", 0))
    if not role and parents and rules > 3:  # as `orders.customer.id`
        role, rank = ranks.get(parents[-1] + last, ("", 0))
    if role == "time" and parents and parents[-1] in _ENTITIES:
        role = ""  # `product.created_at` is the product's time, and not the event's
    return ranks.get(plain(name), (role, rank + INNER))


def is_basket(name: str) -> bool:
    """Whether a session column of this name holds orders or baskets. Shopify calls its order `Name`."""
    role, rank = usual(name)
    return (role == "session" and rank % INNER >= ORDER) or plain(name) == "name"


def is_interest(event_type: str) -> bool:
    """False for the known names of impressions, removals and refunds."""
    return not _NO_INTEREST.fullmatch(plain(event_type))


@dataclass(frozen=True)
class Choice:
    """The user's `--columns`."""

    named: Mapping[str, str] = field(default_factory=dict)
    """By role: a column's name, its number from 1, or `none`."""
    dates: str | None = None
    encoding: str | None = None
    files: str | None = None

    @classmethod
    def parse(cls, text: str | None) -> Self:
        named: dict[str, str] = {}
        for number, part in enumerate((text or "").split(","), 1):
            key, equals, value = (piece.strip() for piece in part.partition("="))
            if not equals and plain(key) in _SKIP:
                continue
            role = plain(key) if plain(key) in _OPTIONS else _SYNONYMS.get(plain(key))
            if role is None:
                error = unknown("--columns role", key, (*ROLES, *_OPTIONS))
                raise InputError(
                    f"{error} Write item=NAME,time=NAME, or the roles in order: user,item,_,time."
                )
            if role in named:
                raise InputError(f"--columns gives {role} twice.")
            named[role] = (value or "none") if equals else str(number)
        dates, files = named.pop("dates", None), named.pop("files", None)
        if dates and dates.lower() not in DATES:
            raise unknown("--columns dates value", dates, DATES)
        encoding = named.pop("encoding", None)
        try:
            b"a".decode(encoding or "utf-8", "replace")
        except (LookupError, ValueError):
            raise InputError(
                f"--columns: {encoding!r} is no encoding. Give one such as utf-8, cp1251, shift_jis or gbk."
            ) from None
        return cls(named, dates and dates.lower(), encoding, files)

    def places(self) -> list[int]:
        """The columns that are given by number, from 0."""
        return [int(given) - 1 for given in self.named.values() if given.isdigit() and int(given)]

    def role(self, name: str) -> str | None:
        """The role that a column of this name could have."""
        for role, given in self.named.items():
            if not given.isdigit() and given.lower() != "none" and plain(given) == plain(name):
                return role
        return usual(name)[0] or None
