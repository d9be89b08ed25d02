"""Write made-up daily logs for three rooms, with a gap and an empty cell, into ./data."""

import math
import random
from datetime import datetime, timedelta
from pathlib import Path

DAYS = {"attic": 14, "cellar": 7, "kitchen": 2}

for room, days in DAYS.items():
    draw, folder = random.Random(room), Path(__file__).parent / "data" / room
    folder.mkdir(parents=True, exist_ok=True)
    temperature, heater = 18.0, 0
    for day in range(days):
        lines = ["time,sensor,outside,heater,temperature"]
        for step in range(144):
            time = datetime(2026, 3, 1) + timedelta(days=day, minutes=10 * step)
            outside = 8 - 6 * math.cos(2 * math.pi * step / 144) + draw.gauss(0, 0.3)
            heater = int(temperature < (22 if heater else 17))
            temperature += 0.02 * (outside - temperature) + 0.5 * heater + draw.gauss(0, 0.05)
            shown = "" if step == 100 else f"{outside:.2f}"
            if not (day == 1 and 30 <= step < 36):
                lines.append(f"{time.isoformat()},{room}-1,{shown},{heater},{temperature:.2f}")
        (folder / f"log-{time:%Y-%m-%d}.csv").write_text("\n".join(lines) + "\n")
