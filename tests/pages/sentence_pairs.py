"""Make the raw file of the guide to sentence pairs."""

import csv

with open("pairs.csv", "w", newline="", encoding="utf-8") as file:
    writer = csv.writer(file)
    writer.writerow(["premise", "hypothesis", "label"])
    for count in range(2, 14):
        writer.writerow([f"{count} dogs run in a park.", "Animals are outside.", "entailment"])
        writer.writerow([f"{count} dogs run in a park.", "Every dog is asleep.", "contradiction"])
