"""When to make a check that costs too much for every step."""


def is_power_of_ten(number: int) -> bool:
    return number == 10 ** (len(str(number)) - 1)
