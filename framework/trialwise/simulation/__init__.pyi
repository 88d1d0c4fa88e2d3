from .choice_simulation import Alternatives as Alternatives
from .choice_simulation import ChoosesInTurn as ChoosesInTurn
from .choice_simulation import choose as choose
from .choice_simulation import settle as settle
from .choice_simulation import tried_in_turn as tried_in_turn
