#!/bin/sh
# One week of a fraud model: sh week.sh 1, then sh week.sh 2, and so on. ROWS sets the data's size.
set -e
week=week-$1 live=models/fraud
train=$week/data/train.tfrecord eval=$week/data/eval.tfrecord
python make_data.py "$week/data" "${ROWS:-100000}" "$1"

# From the second week, the live model picks the sample's hard rows, and is the one to beat.
if [ -d $live ]; then by_live="--model $live" against_live="--against $live"; fi
estrata sample "$eval" -o "$week/sample" --label fraud --size 2000 $by_live

estrata launch -- python -m trainer.task --job-dir "$week/run" \
    --train-files "$train" --eval-files "$week/sample/*.tfrecord"

estrata evaluate "$week/run" --data "$eval" --label fraud --slice country --group customer \
    --reference "$train" $against_live -o "$week/result.json" --report "$week/report.html"

# This fails if the model is worse than the live one, overall or in any country.
estrata push --export "$week/run" --to $live --data "$eval" --label fraud --slice country \
    --require 'auc>=0.75'

estrata explain $live "$week/data/today.tfrecord" --reference "$train" -o "$week/why.csv"
