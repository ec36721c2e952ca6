/* Tells card numbers and IBANs from other numbers of their shape. */
#include "redaction/scan.h"

/* A card number passes Luhn's check, in which every second digit from the right counts double. */
static bool is_card_number(struct characters text, size_t start, size_t end) {
    uint32_t sum = 0, count = 0;
    for (size_t index = end; index-- > start;) {
        uint32_t digit = character_at(text, index) - '0';
        if (digit <= 9)
            sum += count++ % 2 ? digit * 2 % 10 + digit / 5 : digit;
    }
    return sum % 10 == 0;
}

/* An IBAN leaves 1 when divided by 97, after its first four characters are moved to the end and its
 * letters are read as numbers from A = 10. */
static bool is_iban(struct characters text, size_t start, size_t end) {
    uint32_t rest = 0;
    for (size_t i = 0; i < end - start; i++) {
        uint32_t character = character_at(text, start + (i + 4) % (end - start));
        uint32_t digit = character - '0', letter = (character | 0x20) - 'a';
        if (digit <= 9)
            rest = (rest * 10 + digit) % 97;
        else if (letter < 26)
            rest = (rest * 100 + letter + 10) % 97;
    }
    return rest == 1;
}

bool check_digits_hold(enum check check, struct characters text, size_t start, size_t end) {
    return check == CHECK_CARD ? is_card_number(text, start, end) : is_iban(text, start, end);
}
