"""What a trip round the ring costs, learned from the trips so far."""

_LEARNING = 0.04
_FIRST_ROW_SHARE = 0.25  # what a further row is taken to add to a one-row trip, until trips of several sizes show it
_DOUBT = 0.1  # the variance in rows at which the measured cost of a row counts for half


class TripCosts:
    """A line through recent trips. Hops and the reading of weights are in its constant, arithmetic in its slope."""

    def __init__(self) -> None:
        self._trips, self._rows, self._seconds, self._variance, self._covariance = 0, 1.0, 1.0, 0.0, 0.0
        self._row_share = _FIRST_ROW_SHARE  # a slower memory of the slope, for times when all trips have one size

    @property
    def row_s(self) -> float:
        assumed = self._seconds / (self._rows - 1 + 1 / self._row_share)
        fitted = (self._covariance + _DOUBT * assumed) / (self._variance + _DOUBT)
        most = self._seconds / self._rows
        return min(max(fitted, most / 100), most)

    def trip_s(self, rows: int) -> float:
        return self._seconds + self.row_s * (rows - self._rows)

    def observe(self, rows: int, seconds: float) -> None:
        if self._trips:  # a hiccup, or a wait behind a prompt, says little
            seconds = min(seconds, 2 * self.trip_s(rows) + self._seconds / self._rows * max(rows - self._rows, 0))
        self._trips += 1
        weight, more_rows, more_s = max(_LEARNING, 1 / self._trips), rows - self._rows, seconds - self._seconds
        self._rows += weight * more_rows
        self._seconds += weight * more_s
        self._variance = (1 - weight) * (self._variance + weight * more_rows**2)
        self._covariance = (1 - weight) * (self._covariance + weight * more_rows * more_s)
        self._row_share += _LEARNING * (self.row_s / self.trip_s(1) - self._row_share)
